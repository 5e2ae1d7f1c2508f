"""What a build needs to know of CUDA. `accelerators/cuda/` has what a node needs."""
