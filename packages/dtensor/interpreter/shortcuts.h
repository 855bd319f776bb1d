// Methods of DTensor that try a program before PyTorch's dispatcher. See _runtime/compiled.py.

#pragma once

#include "objects.h"
#include "programs.h"

#include <utility>

namespace {

// `closure` is PyTorch's method, and whether its operator is pointwise.
PyObject* call_with_shortcut(PyObject* closure, PyObject* args, PyObject* kwargs) {
  PyObject* method = PyTuple_GET_ITEM(closure, 0);
  if (witness) witness->calls += 2;  // A method that calls another is no operator's.
  Ref key;
  if (PyTuple_GET_SIZE(args) && is_a(PyTuple_GET_ITEM(args, 0), sharded_class) && !is_observed()) {
    const bool refuses_grad = call(grad_enabled, {}) != Py_False;
    Call local(method, PyTuple_GET_ITEM(closure, 1) == Py_True, refuses_grad, args, kwargs);
    key = local.key(true);
    if (Ref program = look_up(programs, key)) {
      Ref result = execute(program, local, args, kwargs, false);
      if (result != Py_NotImplemented) return result.release();
      key = Ref();
    }
  }
  if (PyErr_Occurred()) {
    if (!Ref(declined())) return nullptr;
    key = Ref();
  }
  if (!key) return PyObject_Call(method, args, kwargs);

  Witness seen;
  Witness* const outer = std::exchange(witness, &seen);
  Ref result = PyObject_Call(method, args, kwargs);
  witness = outer;
  if (result && seen.calls == 1 && seen.result.get() == result.get()) {
    Ref given = Py_BuildValue("(ON)", args, as_dict(kwargs).release());
    if (!call(learn, {key, given, seen.arguments, seen.program})) return nullptr;
  }
  return result.release();
}

template <typename Function>
PyCFunction erased(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Dynamo, `pickle` and `help` know the result by the name that it takes from PyTorch's method.
PyObject* wrap_method(PyObject*, PyObject* closure) {
  PyObject *method, *is_pointwise;
  if (!PyArg_ParseTuple(closure, "O!O", &PyMethodDescr_Type, &method, &is_pointwise)) return {};
  // It has to outlive the function, which stays on its class.
  auto* definition = new PyMethodDef(*reinterpret_cast<PyMethodDescrObject*>(method)->d_method);
  definition->ml_meth = erased(call_with_shortcut);
  definition->ml_flags = METH_VARARGS | METH_KEYWORDS;
  Ref function = PyCFunction_New(definition, closure);
  return function ? PyInstanceMethod_New(function) : nullptr;
}

}  // namespace
