/* Joins a cgroup, and prints the nanoseconds that an open and a close of /dev/null take. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int count, char **arguments) {
    if (count != 3 || write(open(arguments[1], O_WRONLY), "0", 1) != 1)
        return 1;
    int opens = atoi(arguments[2]);
    double started = now();
    for (int done = 0; done < opens; done++)
        if (close(open("/dev/null", O_RDWR)))
            return 1;
    printf("%f\n", (now() - started) / opens);
    return 0;
}
