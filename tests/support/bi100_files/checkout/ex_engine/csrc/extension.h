// An empty extension module that any Python 3 can import.
#define Py_LIMITED_API 0x03080000
#include <Python.h>

#define EXTENSION(name)                                             \
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, #name};   \
  PyMODINIT_FUNC PyInit_##name(void) { return PyModule_Create(&definition); }
