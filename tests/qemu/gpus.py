"""The stand-in GPUs, shared with the namespace rig."""

import runpy

from tests.qemu.payload import STANDINS

# By path: importing that rig's package would need the product's dependencies on the host.
script = runpy.run_path(str(STANDINS / "driver.py"))
Gpu, GPUS, CONTROL, MODESET = (script[name] for name in ("Gpu", "GPUS", "CONTROL", "MODESET"))
