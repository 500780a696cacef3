"""Stand-ins for NVIDIA's software. Each file is a script that needs only the standard library."""
