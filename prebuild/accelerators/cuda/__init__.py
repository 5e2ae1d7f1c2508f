"""What a node needs to know of NVIDIA's GPUs. `builder/cuda/` has what a build needs."""
