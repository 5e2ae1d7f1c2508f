__global__ void scale_kernel(float* values) { values[threadIdx.x] *= FACTOR; }
