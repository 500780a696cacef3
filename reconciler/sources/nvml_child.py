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


def main(library: str) -> None:
    import pynvml

    try:
        if library:
            ctypes.CDLL(library)  # pynvml then finds it by its soname
        pynvml.nvmlInit()
        answer = survey(pynvml)
        pynvml.nvmlShutdown()
    except (OSError, pynvml.NVMLError) as error:
        answer = {"error": str(error)}
    sys.stdout.write("\n" + json.dumps(answer))


if __name__ == "__main__":
    main(sys.argv[1])
