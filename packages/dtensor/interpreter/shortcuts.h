// Methods of DTensor that try a program before PyTorch's dispatcher. See _runtime/compiled.py.

#pragma once

#include "objects.h"
#include "programs.h"

#include <utility>

namespace {

PyObject* call_with_shortcut(PyObject* method, bool is_pointwise, PyObject* args,
                             PyObject* kwargs) {
  if (witness) witness->calls += 2;  // A method that calls another is no operator's.
  Ref key;
  bool refuses_grad = false;
  if (may_skip_dispatcher(args, refuses_grad) && is_a(PyTuple_GET_ITEM(args, 0), sharded_class)) {
    Call local(method, is_pointwise, refuses_grad, args, kwargs);
    key = local.key(true);
    if (Ref program = look_up(programs, key)) {
      Ref result = execute(program, local, args, kwargs, false, true);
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

// `closure` has the arguments of `wrap_method`.
PyObject* wrapped(PyObject* closure, PyObject* args, PyObject* kwargs) {
  const bool is_pointwise = PyTuple_GET_ITEM(closure, 1) == Py_True;
  return call_with_shortcut(PyTuple_GET_ITEM(closure, 0), is_pointwise, args, kwargs);
}

// As a method, it would also make the class a sequence, and `torch.tensor([scalar])` empty.
PyObject* indexed(PyObject* self, PyObject* index) {
  Ref args = PyTuple_Pack(2, self, index);
  return args ? call_with_shortcut(subscript, false, args, nullptr) : nullptr;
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
  definition->ml_meth = erased(wrapped);
  definition->ml_flags = METH_VARARGS | METH_KEYWORDS;
  Ref function = PyCFunction_New(definition, closure);
  return function ? PyInstanceMethod_New(function) : nullptr;
}

}  // namespace
