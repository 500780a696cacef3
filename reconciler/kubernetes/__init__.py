"""Events on the pods that lose their GPUs. The client is imported only while they are on."""
