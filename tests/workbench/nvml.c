/* A stand-in for libnvidia-ml: four GPUs whose indices run against PCI order, and two MIG devices on
 * minor 1. STANDIN_NVML in the environment picks a fault: hang, crash or mismatch. STANDIN_FABRIC is the
 * GPUs' fabric state, which they lack without it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, MISMATCH = 18 };

struct device { unsigned minor, gpu_instance, compute_instance; const char *mig_uuid; };
static struct device gpus[] = {{1}, {3}, {0}, {2}};
static struct device slots[] = {
    {1, 2, 0, "MIG-11111111-aaaa-5000-8000-000000000001"},
    {1, 7, 1, "MIG-22222222-aaaa-5000-8000-000000000002"},
};

int nvmlInitWithFlags(unsigned flags) {
    const char *fault = getenv("STANDIN_NVML") ?: "";
    if (!strcmp(fault, "hang")) pause();
    if (!strcmp(fault, "crash")) abort();
    return strcmp(fault, "mismatch") ? SUCCESS : MISMATCH;
}
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return code == MISMATCH ? "Driver/library version mismatch" : "error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **out) { *out = &gpus[index]; return SUCCESS; }
int nvmlDeviceGetMinorNumber(struct device *d, unsigned *out) { *out = d->minor; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(struct device *d, unsigned *out) { *out = d->gpu_instance; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(struct device *d, unsigned *out) { *out = d->compute_instance; return SUCCESS; }

int nvmlDeviceGetUUID(struct device *d, char *out, unsigned size) {
    if (d->mig_uuid) snprintf(out, size, "%s", d->mig_uuid);
    else snprintf(out, size, "GPU-%ua1b2c3d-0000-4000-8000-00000000000%u", d->minor, d->minor);
    return SUCCESS;
}
struct fabric { unsigned char cluster[16]; unsigned status, clique, state; };
int nvmlDeviceGetGpuFabricInfo(struct device *d, struct fabric *out) {
    if (!getenv("STANDIN_FABRIC")) return NOT_SUPPORTED;
    *out = (struct fabric){.state = atoi(getenv("STANDIN_FABRIC"))};
    return SUCCESS;
}
int nvmlDeviceGetMaxMigDeviceCount(struct device *d, unsigned *out) {
    *out = 7;
    return d->minor == 1 ? SUCCESS : NOT_SUPPORTED;
}
int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned slot, struct device **out) {
    if (slot >= 2) return NOT_FOUND;
    *out = &slots[slot];
    return SUCCESS;
}
