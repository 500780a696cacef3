/*
 * The only program in the test image: `probe NAME` opens devices on request, inside the container.
 * An exec, or a process joining the cgroup, would raise events that could wake the daemon by luck.
 *
 * One request per connection to /dev/probe.sock:
 *   open PATH    answers 0 or the errno
 *   hold PATH    the same, and keeps the descriptor
 *   watch PATH   answers "watching", then opens in a loop on CPU 1 until the peer stops writing; then
 *                answers with the number of opens, and "START END" (monotonic ns) for each outage
 *   exit STATUS  ends the container
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define MAX_OUTAGES 65536

static int try_open(const char *path)
{
	int fd = open(path, O_RDWR);

	return fd < 0 ? errno : close(fd);
}

static long long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void watch(int peer, const char *path)
{
	static long long edges[2 * MAX_OUTAGES];
	struct pollfd stop = { .fd = peer, .events = POLLIN };
	long opens = 0;
	int count = 0;
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(1, &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus)) {
		dprintf(peer, "no CPU 1: %m\n");
		return;
	}
	dprintf(peer, "watching\n");
	while (count < 2 * MAX_OUTAGES && (++opens % 256 || !poll(&stop, 1, 0)))
		if ((try_open(path) != 0) != count % 2)
			edges[count++] = now();
	if (count % 2)
		edges[count++] = now();

	dprintf(peer, "%ld\n", opens);
	for (int i = 0; i < count; i += 2)
		dprintf(peer, "%lld %lld\n", edges[i], edges[i + 1]);
}

static void leave(int signal)
{
	_exit(0);
}

int main(int argc, char **argv)
{
	struct sockaddr_un address = { AF_UNIX, "/dev/probe.sock" };
	int server;

	signal(SIGTERM, leave);
	signal(SIGPIPE, SIG_IGN);
	while (argc < 2) /* a pod's sandbox */
		pause();

	server = socket(AF_UNIX, SOCK_STREAM, 0);
	if (bind(server, (struct sockaddr *)&address, sizeof(address)) || listen(server, 8)) {
		perror(address.sun_path);
		return 1;
	}
	for (;;) {
		char request[256] = "";
		int peer = accept(server, NULL, NULL);

		if (read(peer, request, sizeof(request) - 1) > 0) {
			if (!strncmp(request, "open ", 5))
				dprintf(peer, "%d\n", try_open(request + 5));
			else if (!strncmp(request, "hold ", 5))
				dprintf(peer, "%d\n", open(request + 5, O_RDWR) < 0 ? errno : 0);
			else if (!strncmp(request, "watch ", 6))
				watch(peer, request + 6);
			else if (!strncmp(request, "exit ", 5))
				return atoi(request + 5);
		}
		close(peer);
	}
}
