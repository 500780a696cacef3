/* A mock libcuda. NVIDIA's toolkit looks for the file and mounts it, but computes nothing with it. */
int cuInit(unsigned flags) { return 0; }
