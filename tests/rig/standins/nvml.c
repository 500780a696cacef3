/* A mock libnvidia-ml with enough calls for NVIDIA's toolkit, its device plugin and the reconciler.
 * It answers from a table that the stand-in driver writes. VERSION comes from the compiler's command line. */
#include <stdio.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9 };
enum { SLOTS = 7, GPU_MEGABYTES = 40960, INSTANCE_MEGABYTES = 4864, BRAND_TESLA = 2, AMPERE = 7 };

/* A GPU or a MIG device. A MIG device also serves as the handle of its GPU and compute instances. */
typedef struct { char uuid[64], bus[16]; int minor, parent, index, gi, ci; } device;
typedef struct { char legacy_id[16]; unsigned domain, bus, slot, id, subsystem; char bus_id[32]; } pci_info;
typedef struct { unsigned long long total, free, used; } memory;
typedef struct { unsigned engines[6], gi_slices, ci_slices; unsigned long long megabytes; } attributes;
typedef struct { device *gpu; unsigned id, profile, start, size; } gi_info;
typedef struct { device *gpu, *gi; unsigned id, profile, start, size; } ci_info;
typedef struct { unsigned id, p2p, slices, count, engines[6]; unsigned long long megabytes; } gi_profile;
typedef struct { unsigned id, slices, count, engines[6]; } ci_profile;

/* The GPUs come first, in the order of their indices. */
static device devices[16];
static int total, gpus;

#define ANSWER(value) { *out = (value); return SUCCESS; }
#define TEXT(value) { snprintf(out, size, "%s", value); return SUCCESS; }
#define FIND(condition) { \
    for (device *d = devices; d < devices + total; d++) if (condition) ANSWER(d) \
    return NOT_FOUND; }

static int is_mig(device *d) { return d->parent >= 0; }
static int has_instances(device *gpu) {
    for (int i = gpus; i < total; i++) if (devices + devices[i].parent == gpu) return 1;
    return 0;
}

int nvmlInit_v2(void) {
    FILE *table = fopen("/run/rig/nvml", "r");
    if (!table) return DRIVER_NOT_LOADED;
    for (total = gpus = 0; total < 16; total++) {
        device *d = &devices[total];
        if (fscanf(table, "%63s %15s %d %d %d %d %d", d->uuid, d->bus, &d->minor, &d->parent, &d->index,
                   &d->gi, &d->ci) != 7) break;
        gpus += !is_mig(d);
    }
    fclose(table);
    return total ? SUCCESS : DRIVER_NOT_LOADED;
}
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return code == DRIVER_NOT_LOADED ? "Driver Not Loaded" : "error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) TEXT(VERSION)
int nvmlSystemGetCudaDriverVersion(int *out) ANSWER(12040)
/* Refusing this turns the device plugin's health checks off. */
int nvmlEventSetCreate(void **out) { return NOT_SUPPORTED; }

int nvmlDeviceGetCount_v2(unsigned *out) ANSWER(gpus)
int nvmlDeviceGetHandleByIndex_v2(int index, device **out) FIND(!is_mig(d) && d->index == index)
int nvmlDeviceGetHandleByUUID(const char *uuid, device **out) FIND(!strcmp(d->uuid, uuid))
int nvmlDeviceGetIndex(device *d, unsigned *out) ANSWER(d->index)
int nvmlDeviceGetMinorNumber(device *d, unsigned *out) ANSWER(d->minor)
int nvmlDeviceGetUUID(device *d, char *out, unsigned size) TEXT(d->uuid)
int nvmlDeviceGetName(device *d, char *out, unsigned size) TEXT("Stand-in GPU")
int nvmlDeviceGetBrand(device *d, unsigned *out) ANSWER(BRAND_TESLA)
int nvmlDeviceGetArchitecture(device *d, unsigned *out) ANSWER(AMPERE)
int nvmlDeviceGetCudaComputeCapability(device *d, int *major, int *out) { *major = 8; ANSWER(0) }
int nvmlDeviceGetMemoryInfo(device *d, memory *out) {
    unsigned long long bytes = (is_mig(d) ? INSTANCE_MEGABYTES : GPU_MEGABYTES) * 1048576ULL;
    ANSWER(((memory){bytes, bytes, 0}))
}
int nvmlDeviceGetPciInfo(device *d, pci_info *out) {
    memset(out, 0, sizeof *out);
    sscanf(d->bus, "%x:%x:%x", &out->domain, &out->bus, &out->slot);
    snprintf(out->legacy_id, sizeof out->legacy_id, "%04X:%02X:%02X.0", out->domain, out->bus, out->slot);
    snprintf(out->bus_id, sizeof out->bus_id, "%08X:%02X:%02X.0", out->domain, out->bus, out->slot);
    return SUCCESS;
}
int nvmlDeviceGetPciInfo_v3(device *d, pci_info *out) { return nvmlDeviceGetPciInfo(d, out); }

/* On a node with any instance, every GPU is capable of MIG. */
int nvmlDeviceGetMigMode(device *d, unsigned *current, unsigned *pending) {
    *current = *pending = has_instances(d);
    return total > gpus ? SUCCESS : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(device *d, unsigned *out) ANSWER(total > gpus ? SLOTS : 0)
int nvmlDeviceGetMigDeviceHandleByIndex(device *gpu, int slot, device **out)
    FIND(d->parent == gpu->index && d->index == slot)
int nvmlDeviceIsMigDeviceHandle(device *d, unsigned *out) ANSWER(is_mig(d))
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device *d, device **out) ANSWER(&devices[d->parent])
int nvmlDeviceGetGpuInstanceId(device *d, unsigned *out) ANSWER(d->gi)
int nvmlDeviceGetComputeInstanceId(device *d, unsigned *out) ANSWER(d->ci)

/* There is one profile, which the device plugin names 1g.5gb. */
int nvmlDeviceGetAttributes_v2(device *d, attributes *out)
    ANSWER(((attributes){.gi_slices = 1, .ci_slices = 1, .megabytes = INSTANCE_MEGABYTES}))
int nvmlDeviceGetGpuInstanceById(device *gpu, int id, device **out) FIND(d->parent == gpu->index && d->gi == id)
int nvmlGpuInstanceGetComputeInstanceById(device *gi, int id, device **out) ANSWER(gi)
int nvmlGpuInstanceGetInfo(device *d, gi_info *out) ANSWER(((gi_info){&devices[d->parent], d->gi}))
int nvmlComputeInstanceGetInfo_v2(device *d, ci_info *out) ANSWER(((ci_info){&devices[d->parent], d, d->ci}))
int nvmlDeviceGetGpuInstanceProfileInfo(device *d, unsigned profile, gi_profile *out) {
    if (profile) return NOT_SUPPORTED;
    ANSWER(((gi_profile){.slices = 1, .count = SLOTS, .megabytes = INSTANCE_MEGABYTES}))
}
int nvmlGpuInstanceGetComputeInstanceProfileInfo(device *d, unsigned profile, unsigned engine, ci_profile *out) {
    if (profile || engine) return NOT_SUPPORTED;
    ANSWER(((ci_profile){.slices = 1, .count = 1}))
}
