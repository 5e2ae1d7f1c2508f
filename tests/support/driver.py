"""Stand-ins for the GPU driver's two libraries."""

import lab

_COMMON = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int arch(long n) { int a[8] = {0}; sscanf(getenv("TEST_GPUS"), "%d %d %d %d", a, a+1, a+2, a+3); return a[n]; }
"""
_MANAGEMENT = r"""
int nvmlInit_v2(void) { return atoi(getenv("TEST_NVML_STATUS") ?: "0"); }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int* version) { *version = 12020; return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { for (*count = 0; arch(*count); ++*count); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, long* handle) { *handle = n; return 0; }
int nvmlDeviceGetUUID(long n, char* uuid, unsigned size) { sprintf(uuid, "GPU-%ld", n); return 0; }
int nvmlDeviceGetCudaComputeCapability(long n, int* major, int* minor) {
    *major = arch(n) / 10; *minor = arch(n) % 10; return 0;
}
"""
_CUDA = r"""
int started;
int cuInit(unsigned flags) { started = 1; if (arch(0) < 0) abort(); return arch(0) ? 0 : 100; }
int cuDriverGetVersion(int* version) { *version = 12020; return 0; }
int cuDeviceGetCount(int* count) { for (*count = 0; arch(*count); ++*count); return 0; }
int cuDeviceGet(int* device, int n) { *device = n; return 0; }
int cuDeviceGetUuid(char* uuid, int n) { memset(uuid, 17 * n, 16); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int n) {
    *value = attribute == 75 ? arch(n) / 10 : attribute == 76 ? arch(n) % 10 : 0; return 0;
}
"""
NVML, CUDA = "libnvidia-ml.so.1", "libcuda.so.1"


def gpus(folder, *archs, libraries=(NVML,)):
    """The variables that give a process these GPUs, such as 75 and 80, with a CUDA 12.2 driver."""
    (place := folder / "driver").mkdir(exist_ok=True)
    for name in libraries:
        if not (place / name).exists():
            source = _COMMON + {NVML: _MANAGEMENT, CUDA: _CUDA}[name]
            lab.run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", place / name, input=source, text=True)
    return {"LD_LIBRARY_PATH": place, "TEST_GPUS": " ".join(map(str, archs)), "CUDA_VISIBLE_DEVICES": None}
