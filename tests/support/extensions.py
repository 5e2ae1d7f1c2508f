"""A small project with extensions that compile in a second, and a job that loads them."""

import json
import textwrap

_MODULE = """
#include <Python.h>
#include "answer.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "toy"};
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", ANSWER + EXTRA);
    return module;
}
"""
_LIBRARY = """
#include <torch/library.h>
int64_t twice(int64_t x) { return 2 * x; }
TORCH_LIBRARY(toy_library, m) { m.def("twice", &twice); }
"""
FILES = {
    "src/module.cpp": _MODULE,
    "src/library.cpp": _LIBRARY,
    "src/kernel.cu": "__global__ void kernel(int* x) { *x = 1; }\n",
    "include/answer.h": '#include "../shared/base.h"\n#define ANSWER (BASE + 2)\n',
    "shared/base.h": "#define BASE 40\n",
}
_PRELUDE = """
import json, os, shlex, sys, torch
from torch.utils import cpp_extension
here = os.path.dirname(os.path.abspath(__file__))
def module(extra=0, flags=(), sources=(), **options):
    files = [f"{here}/src/{name}" for name in ("module.cpp", *sources)]
    cflags = [f"-DEXTRA={extra}", *flags]
    return cpp_extension.load("Toy", files, cflags, extra_include_paths=[f"{here}/include"], **options)
def library():
    cpp_extension.load("toy_library", [f"{here}/src/library.cpp"], is_python_module=False)
    return torch.ops.toy_library
def inline(**options):
    text = open(f"{here}/src/module.cpp").read()
    return cpp_extension.load_inline(
        "inline", text, extra_cflags=["-DEXTRA=100", shlex.quote(f"-I{here}/include")], **options
    )
def tell(*values):
    print("told:", json.dumps(values))
"""


def write_project(folder, job=""):
    """Return the job's script. It may call `module`, `library` and `inline`, and `tell` the test its results."""
    for name, text in {**FILES, "job.py": _PRELUDE + textwrap.dedent(job)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "job.py"


def told(output):
    return json.loads(output.partition("told: ")[2].partition("\n")[0])


def hardware(artifact):
    """Return the GPU archs or the CPU level that an artifact of a report needs."""
    needs = artifact["requirements"]
    return ";".join(needs["cubins"]) or needs["cpu_level"] or "any hardware"
