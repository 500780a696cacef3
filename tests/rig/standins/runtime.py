#!/usr/bin/python3 -IS
"""A stand-in for nvidia-container-runtime: adds the hook to the bundle, then becomes runc."""

import json
import os
import sys

HOOK = "/usr/bin/nvidia-container-runtime-hook"


def add_hook(bundle):
    path = os.path.join(bundle, "config.json")
    with open(path) as file:
        spec = json.load(file)
    prestart = spec.setdefault("hooks", {}).setdefault("prestart", [])
    if all(hook["path"] != HOOK for hook in prestart):
        prestart.append({"path": HOOK, "args": [HOOK, "prestart"]})
        with open(path, "w") as file:
            json.dump(spec, file)


def main(arguments):
    if "create" in arguments:
        add_hook(arguments[arguments.index("--bundle") + 1] if "--bundle" in arguments else ".")
    os.execvp("runc", ["runc", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
