"""After a loss and a repair, a container has what the toolkit gave it, and nothing else.

The oracle is the kernel's verdict just after the container started. Each test that needs only the hook
runs on the stand-ins, and also on NVIDIA's real toolkit where a copy is installed.
tests/rig/installed.py gives the layout of the folder.

    sudo REAL_NVIDIA=FOLDER tests/run -m toolkit
"""
