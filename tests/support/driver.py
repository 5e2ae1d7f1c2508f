"""A stand-in for the GPU driver's management library."""

import lab

_SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int arch(long n) { int a[8] = {0}; sscanf(getenv("TEST_GPUS"), "%d %d %d %d", a, a+1, a+2, a+3); return a[n]; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int* version) { *version = 12020; return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { for (*count = 0; arch(*count); ++*count); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, long* handle) { *handle = n; return 0; }
int nvmlDeviceGetUUID(long n, char* uuid, unsigned size) { sprintf(uuid, "GPU-%ld", n); return 0; }
int nvmlDeviceGetCudaComputeCapability(long n, int* major, int* minor) {
    *major = arch(n) / 10; *minor = arch(n) % 10; return 0;
}
"""


def gpus(folder, *archs):
    """The variables that give a process these GPUs, such as 75 and 80, with a CUDA 12.2 driver."""
    library = folder / "driver/libnvidia-ml.so.1"
    if not library.exists():
        library.parent.mkdir()
        lab.run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=_SOURCE, text=True)
    return {"LD_LIBRARY_PATH": library.parent, "TEST_GPUS": " ".join(map(str, archs)), "CUDA_VISIBLE_DEVICES": None}
