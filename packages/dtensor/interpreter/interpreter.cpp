// Runs the programs that Python has made: build a call's key, unwrap, run the kernel, wrap.
//
// It decides nothing, and dtensor gives the same results without it. It uses only Python's C API,
// so one build serves every version of PyTorch. See _runtime/compiled.py.
//
// The headers are parts of this one translation unit, so that calls between them can be inlined.

#include <Python.h>

#include "objects.h"
#include "programs.h"
#include "shortcuts.h"

namespace {

PyObject* configure(PyObject*, PyObject* objects) {
#define READ(identifier)                                               \
  if (!(identifier = PyMapping_GetItemString(objects, #identifier))) { \
    programs = nullptr;                                                \
    return nullptr;                                                    \
  }
  CONFIGURED(READ)
  return Py_NewRef(Py_None);
}

PyMethodDef methods[] = {
    {"configure", configure, METH_O, nullptr},
    {"run", erased(run<Entry::kRun>), METH_FASTCALL, nullptr},
    {"enter", erased(run<Entry::kEnter>), METH_FASTCALL, nullptr},
    {"shortcut", erased(run<Entry::kShortcut>), METH_FASTCALL, nullptr},
    {"wrap_method", wrap_method, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_interpreter", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__interpreter() {
#define INTERN(identifier) \
  if (!(name::identifier = PyUnicode_InternFromString(#identifier))) return nullptr;
  ATTRIBUTES(INTERN)
  return PyModule_Create(&definition);
}
