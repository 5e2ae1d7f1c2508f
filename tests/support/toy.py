"""A real DeepSpeed in which one op's sources are replaced by a few lines that compile in a second."""

import lab

OP = "reflow_cpu_lion"  # it has a CPU level, and DeepSpeed never loads it unasked
CUDA_OP = "spatial_inference"
LOAD = "from deepspeed.ops.op_builder import ReflowCPULionBuilder as Builder; op = Builder().load()"

_SOURCE = """
#include <Python.h>
#include "toy.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "toy"};
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", ANSWER);
    return module;
}
"""


def plant(prefix):
    """In a clone that has its own copy of `deepspeed`. The op's `answer` is what `header` defines."""
    source(prefix).write_text(_SOURCE)
    header(prefix).write_text("#define ANSWER 42\n")
    with builder(prefix).open("a") as file:
        file.write("\n    def sources(self):\n        return ['csrc/toy.cpp']\n")
    return prefix


def plant_cuda(prefix):
    """The same for an op with a kernel, which every release has."""
    source(prefix).write_text(_SOURCE)
    source(prefix).with_suffix(".cu").write_text("__global__ void kernel(int* x) { *x = 1; }\n")
    header(prefix).write_text("#define ANSWER 42\n")
    with (builder(prefix).parent.parent.resolve() / f"{CUDA_OP}.py").open("a") as file:
        file.write("\n    def sources(self):\n        return ['csrc/toy.cpp', 'csrc/toy.cu']\n")
    return prefix


def source(prefix):
    return lab.site_packages(prefix) / "deepspeed/ops/csrc/toy.cpp"


def header(prefix):
    return lab.site_packages(prefix) / "deepspeed/ops/csrc/includes/toy.h"


def builder(prefix):
    """Its file, which ends inside the class: more methods can be appended."""
    return lab.site_packages(prefix) / f"deepspeed/ops/op_builder/cpu/{OP}.py"
