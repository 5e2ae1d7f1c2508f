#include <Python.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stored"};

PyMODINIT_FUNC PyInit_stored() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", 42);
    return module;
}
