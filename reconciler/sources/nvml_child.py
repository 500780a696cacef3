"""The program that nvml.py runs. Its last line of output is one JSON object."""

import ctypes
import json
import sys
from typing import Any


def survey(nvml: Any) -> dict[str, object]:
    indices, mig = [], []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            minor = nvml.nvmlDeviceGetMinorNumber(gpu)
            indices.append((index, minor, nvml.nvmlDeviceGetUUID(gpu).lower()))
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
        except nvml.NVMLError:
            continue  # a GPU that is lost, or has no MIG, must not hide the others
        for slot in range(slots):
            try:
                device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
                instances = (
                    nvml.nvmlDeviceGetGpuInstanceId(device),
                    nvml.nvmlDeviceGetComputeInstanceId(device),
                )
                mig.append((nvml.nvmlDeviceGetUUID(device).lower(), minor, slot, *instances))
            except nvml.NVMLError:
                continue  # an empty slot
    return {"indices": indices, "mig": mig}


def fabric_states(nvml: Any) -> list[tuple[int, int]]:
    states = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpu, info = nvml.nvmlDeviceGetHandleByIndex(index), nvml.c_nvmlGpuFabricInfo_t()
            nvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info))
            states.append((nvml.nvmlDeviceGetMinorNumber(gpu), info.state))
        except nvml.NVMLError:
            continue  # a GPU before Hopper, or a driver without the call
    return states


def main(library: str, *options: str) -> None:
    import pynvml

    try:
        if library:
            ctypes.CDLL(library)  # pynvml then finds it by its soname
        pynvml.nvmlInit()
        answer = survey(pynvml)
        if "--fabric" in options:
            answer["fabric"] = fabric_states(pynvml)
        pynvml.nvmlShutdown()
    except (OSError, pynvml.NVMLError) as error:
        answer = {"error": str(error)}
    sys.stdout.write("\n" + json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
