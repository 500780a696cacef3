"""Runs this package's functions on request: a line of JSON in, a line of JSON out. An error ends it."""

import gc
import importlib
import json
import os
import sys


def main():
    if not os.path.isfile("/run/rig/devices"):
        sys.exit("this rewrites cgroups and pins every process: run it only inside a rig")
    gc.disable()  # a collection in a prober would pass for an outage
    for line in sys.stdin:
        name, arguments, keywords = json.loads(line)
        module, _, function = name.partition(".")
        result = getattr(importlib.import_module(f"guest.{module}"), function)(*arguments, **keywords)
        print(json.dumps(result), flush=True)
        gc.collect(0)


if __name__ == "__main__":
    main()
