// Runs the programs that Python has made: build a call's key, unwrap, run the kernel, wrap.
//
// It decides nothing, and dtensor gives the same results without it. It uses only Python's C API,
// so one build serves every version of PyTorch. See _runtime/compiled.py.
//
// The headers are parts of this one translation unit, so that calls between them can be inlined.

#include <Python.h>

#include <string_view>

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
#define FIND(type, identifier)                    \
  if (!identifier##_of.find(type, #identifier)) { \
    programs = nullptr;                           \
    return nullptr;                               \
  }
  SLOTS(FIND)
  reinterpret_cast<PyTypeObject*>(sharded_class)->tp_as_mapping->mp_subscript = indexed;
  return Py_NewRef(Py_None);
}

// `apparent_class`, which has another answer only for a caller in torch.distributed or PEFT.
PyObject* class_of(PyObject*, PyObject* tensor) {
  Ref module = field(PyEval_GetGlobals(), name::__name__);
  const char* text = module && PyUnicode_Check(module.get()) ? PyUnicode_AsUTF8(module) : "";
  if (!text) return nullptr;
  const std::string_view caller(text);
  const bool is_near = programs && (caller.rfind("torch.distributed.", 0) == 0 ||
                                    caller == "peft.utils.save_and_load");
  return is_near ? call(apparent_class, {tensor}).release() : Py_NewRef(Py_TYPE(tensor));
}

// `Sharded._wrap`.
PyObject* wrap_local(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (count != 2 || !programs || !is_layout(given[1])) {
    return PyErr_Format(PyExc_TypeError, "expected (local, layout), after configure()");
  }
  return filled(shell(given[1], given[0]), given[0], given[1], nullptr).release();
}

// Whether `containers` hold just the objects in `expected`. See `items_of` in proxy_trace.
PyObject* holds_items(PyObject*, PyObject* args) {
  PyObject *containers, *expected;
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &containers, &PyTuple_Type, &expected)) {
    return nullptr;
  }
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* item) {
    return next < PyTuple_GET_SIZE(expected) && PyTuple_GET_ITEM(expected, next++) == item;
  };
  const Py_ssize_t count = PyTuple_GET_SIZE(containers);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (i + 16 < count) __builtin_prefetch(PyTuple_GET_ITEM(containers, i + 16));
    PyObject *container = PyTuple_GET_ITEM(containers, i), *key, *value;
    if (PyDict_Check(container)) {
      Py_ssize_t at = 0;
      while (PyDict_GET_SIZE(container) && PyDict_Next(container, &at, &key, &value)) {
        if (!is_next(key) || !is_next(value)) Py_RETURN_FALSE;
      }
    } else {
      const Ref items = PyObject_GetIter(container);
      while (const Ref item = items ? PyIter_Next(items) : nullptr) {
        if (!is_next(item)) Py_RETURN_FALSE;
      }
      if (PyErr_Occurred()) return nullptr;
    }
    if (!is_next(container)) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

PyMethodDef methods[] = {
    {"holds_items", holds_items, METH_VARARGS, nullptr},
    {"class_of", class_of, METH_O, nullptr},
    {"configure", configure, METH_O, nullptr},
    {"run", erased(run<Entry::kRun>), METH_FASTCALL, nullptr},
    {"enter", erased(run<Entry::kEnter>), METH_FASTCALL, nullptr},
    {"shortcut", erased(run<Entry::kShortcut>), METH_FASTCALL, nullptr},
    {"wrap", erased(wrap_local), METH_FASTCALL, nullptr},
    {"wrap_method", wrap_method, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_interpreter", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__interpreter() {
#define INTERN(identifier) \
  if (!(name::identifier = PyUnicode_InternFromString(#identifier))) return nullptr;
  ATTRIBUTES(INTERN)
  return PyModule_Create(&definition);
}
