"""Finds installed copies of NVIDIA's libraries, in the folder that REAL_NVIDIA_LIBS names.

driver-VERSION/   nvidia-smi, libnvidia-ml.so.1 and libcuda.so.1
cuda-runtime/     one libcudart.so.*, which must run on each of those drivers
"""

import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "REAL_NVIDIA_LIBS"


class Driver(NamedTuple):
    folder: Path
    runtime: Path

    @property
    def version(self):
        return self.folder.name.removeprefix("driver-")

    @property
    def leaves_a_thread(self):
        return int(self.version.partition(".")[0]) >= 550


def drivers():
    if not os.environ.get(VARIABLE):
        return []
    root = Path(os.environ[VARIABLE])
    folders, runtimes = sorted(root.glob("driver-*")), sorted(root.glob("cuda-runtime/libcudart.so.*"))
    assert folders and runtimes, f"{VARIABLE} names {root}, which needs driver-*/ and cuda-runtime/"
    return [Driver(folder, runtimes[0]) for folder in folders]
