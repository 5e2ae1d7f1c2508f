// torch's main header would take a minute to compile. This one still needs a function of torch's library.
#include <Python.h>
#include <c10/util/Type.h>

#include "factor.h"

#ifndef MAJOR
#define MAJOR 0
#endif

static PyObject* scale(PyObject*, PyObject* value) { return PyFloat_FromDouble(PyFloat_AsDouble(value) * factor()); }

static PyObject* facts(PyObject*, PyObject*) {
    return Py_BuildValue("{s:s,s:l,s:i}", "int", c10::demangle("i").c_str(), "standard", __cplusplus, "major", MAJOR);
}

static PyMethodDef methods[] = {{"scale", scale, METH_O}, {"facts", facts, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
