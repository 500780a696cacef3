"""What the bundle leaves out. tests/deploy/test_bundle.py imports all that the product does."""

import shutil
from pathlib import Path

# Globs below the standard library's folder.
STANDARD_LIBRARY = (
    *("site-packages", "config-*", "*.orig", "_sysconfigdata_*conda*", "**/__pycache__"),
    *("curses", "dbm", "ensurepip", "idlelib", "pydoc_data", "_pyrepl", "test", "tkinter", "turtle*"),
    *("venv", "xmlrpc", "__phello__"),
    *(f"lib-dynload/{module}.*" for module in ("_bz2", "_lzma", "_uuid")),
    *(f"lib-dynload/{module}.*" for module in ("_curses*", "_tkinter", "readline", "_interp*")),
    *(f"lib-dynload/{module}.*" for module in ("*test*", "xx*")),
)

# rich needs these only to show Markdown and source code.
LIBRARIES = ("markdown-it-py", "mdurl", "pygments")

# Globs below site-packages.
SITE_PACKAGES = (
    *("bin", "**/*.c", "**/*.h", "**/*.pxd", "**/*.pxi", "**/*.pyi", "**/*.pyx"),
    # These name the build machine, or list files that are gone.
    *("*.dist-info/direct_url.json", "*.dist-info/RECORD"),
    # It would need libstdc++, and frozenlist falls back to Python without it.
    "frozenlist/*.so",
)


def remove(folder: Path, globs: tuple[str, ...]) -> None:
    for glob in globs:
        for path in list(folder.glob(glob)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
