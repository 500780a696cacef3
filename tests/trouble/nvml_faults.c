/* Linked into the stand-in NVML, it makes the library follow the switch at the path SWITCH. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_on(const char *fault) {
    char word[16] = "";
    FILE *file = fopen(SWITCH, "r");
    if (!file) return 0;
    int found = fscanf(file, "%15s", word) == 1 && !strcmp(word, fault);
    fclose(file);
    if (found) fclose(fopen(SWITCH ".reached", "w"));
    return found;
}

__attribute__((constructor)) static void misbehave(void) {
    while (is_on("hang")) usleep(10000);
    if (is_on("fail")) _exit(1);
    if (is_on("garbage")) {
        fputs("\xff\xfe\n{\"indices\": [[\"x\"]], \"mig\": 7}", stdout);
        exit(0);
    }
}
