"""NVIDIA's real nvidia-smi, NVML, libcuda and CUDA runtime, in a container that loses its GPU.

Each test runs once for each installed driver. installed.py gives the layout of the folder.

    sudo REAL_NVIDIA_LIBS=FOLDER tests/run tests/nvidia
"""
