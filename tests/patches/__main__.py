"""`python -m tests.patches PATCHES ARGUMENT...` applies the patches, and is then `reconciler ARGUMENT...`."""

import importlib
import json
import sys

for module, name, arguments, options in json.loads(sys.argv.pop(1)):
    getattr(importlib.import_module(module), name).__wrapped__(*arguments, **options)

importlib.import_module("reconciler.cli").main()
