/* Preloaded under NVIDIA's real libraries. It prints the kernel's answer to each open() of an NVIDIA node.
 *
 * With SHIM_MINORS, one digit for each of the node's GPUs, it also plays a driver of version SHIM_VERSION:
 * an open that the kernel allowed gets a memfd, whose ioctls succeed. A refusal is always the kernel's.
 * That is enough for NVML to start, and for CUDA to reach every node, but not for CUDA to start.
 * The numbers and layouts are those of the ioctl interface of NVIDIA's open kernel modules. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CONTROL = 0x2a, ALLOCATE = 0x2b, CARD_INFO = 0xc8, CHECK_VERSION = 0xd2 };
enum { BUILD_VERSION = 0x101, ATTACHED_IDS = 0x201, PROBED_IDS = 0x214 };
enum { GPU_NAME = 0x20800110, ARCHITECTURE = 0x20801701 };

struct card { uint32_t valid, domain, bus, product, id, unused[9], minor, name[3]; };
struct allocation { uint32_t client, parent, handle; };
struct control { uint32_t client, object, command, flags; void *answer; uint32_t size; };
struct version { uint32_t size; char *texts[3]; };

static uint32_t id_of(int index) { return (index + 1) << 8; }

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int fd = syscall(SYS_openat, AT_FDCWD, path, flags, va_arg(rest, int)), error = errno;
    va_end(rest);
    if (fd >= 0 || strncmp(path, "/dev/nvidia", strlen("/dev/nvidia")))
        return fd;
    dprintf(STDERR_FILENO, "open %s %s\n", path, strerrorname_np(error));
    if (error == ENXIO && getenv("SHIM_MINORS"))
        return memfd_create(path, MFD_CLOEXEC);
    errno = error;
    return -1;
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));

static void answer(struct control *control, int gpus)
{
    uint32_t *words = control->answer;
    struct version *version = control->answer;
    switch (control->command) {
    case BUILD_VERSION: /* The first call asks only for the size. */
        version->size = 32;
        for (int i = 0; i < 3 && version->texts[i]; i++)
            strcpy(version->texts[i], getenv("SHIM_VERSION"));
        break;
    case ATTACHED_IDS:
    case PROBED_IDS:
        memset(words, 0xff, control->size);
        for (int i = 0; i < gpus; i++)
            words[i] = id_of(i);
        break;
    case GPU_NAME:
        strcpy((char *)&words[1], "Stand-in GPU");
        break;
    case ARCHITECTURE:
        words[0] = 0x170; /* Ampere */
    }
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    const char *minors = getenv("SHIM_MINORS");
    if (!minors || fcntl(fd, F_GET_SEALS) < 0) /* It is no memfd. */
        return syscall(SYS_ioctl, fd, request, argument);
    if (_IOC_TYPE(request) != 'F') /* It is for nvidia-uvm. */
        return 0;

    struct card *cards = argument;
    struct allocation *allocation = argument;
    switch (_IOC_NR(request)) {
    case CHECK_VERSION:
        ((uint32_t *)argument)[1] = 1; /* Recognised. */
        break;
    case CARD_INFO:
        for (int i = 0; minors[i]; i++)
            cards[i] = (struct card){.valid = 1, .bus = i + 1, .id = id_of(i), .minor = minors[i] - '0'};
        break;
    case ALLOCATE:
        if (!allocation->handle)
            allocation->handle = 0xc1d00001;
        break;
    case CONTROL:
        answer(argument, strlen(minors));
    }
    return 0;
}
