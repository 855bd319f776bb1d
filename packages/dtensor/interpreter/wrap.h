// Making DTensors of local results, as `wrap` in _runtime/program.py does.

#pragma once

#include "objects.h"

#include <utility>

namespace {

// Gives a shell its fields. With a `base` it is an alias of that, as after Sharded._view.
Ref filled(Ref shell, PyObject* local, PyObject* layout, PyObject* base) {
  Ref fields = shell ? PyObject_GenericGetDict(shell, nullptr) : nullptr;
  if (!fields || PyDict_SetItem(fields, name::_local_tensor, local) < 0 ||
      PyDict_SetItem(fields, name::_layout, layout) < 0) {
    return {};
  }
  if (!base) return shell;
  Ref memory = field(Ref(PyObject_GenericGetDict(base, nullptr)), name::_memory);
  if (!memory) memory = call_method(base, name::_shared_memory);
  return memory && PyDict_SetItem(fields, name::_memory, memory) == 0 ? std::move(shell) : Ref();
}

// The shell of a view of `tensor`, which autograd knows all about with no call of
// `__torch_dispatch__`. It is made from their common base, as autograd would remake a plain view:
// a view of a view would copy the whole chain of calls that led to it.
Ref shell_of_view(PyObject* tensor, PyObject* layout) {
  Ref base = attribute(tensor, name::_base);
  if (base == Py_None) base = Py_NewRef(tensor);
  if (!base || !is_a(base, sharded_class) || !is_layout(layout)) return {};
  if (base != tensor) {  // It may have been given other memory since, or have another dtype.
    const Ref own = PyObject_GenericGetDict(tensor, nullptr);
    const Ref its = PyObject_GenericGetDict(base, nullptr);
    if (field(own, name::_memory).get() != field(its, name::_memory).get()) return {};
    if (dtype_of(layout) != attribute(base, name::dtype).get()) return {};
  }
  static PyObject* spare = nullptr;  // Making a guard takes longer than using it.
  Ref guard = spare ? Ref(std::exchange(spare, nullptr)) : call(only_views, {});
  if (!call_method(guard, name::__enter__)) return {};
  Ref view = call(as_strided, {base, shape_of(layout), stride_of(layout), offset_of(layout)});
  view = call(as_subclass, {view, sharded_class});
  if (!view) PyErr_Clear();  // The dispatcher takes the call.
  PyObject* leaving[] = {guard, Py_None, Py_None, Py_None};
  if (!Ref(PyObject_VectorcallMethod(name::__exit__, leaving, 4, nullptr))) return {};
  if (!spare) spare = guard.release();
  return view;
}

// Whether these are the strides that PyTorch gives a new tensor of this shape.
bool is_row_major(PyObject* shape, PyObject* stride) {
  if (!PyTuple_Check(shape) || !PyTuple_Check(stride) || Py_SIZE(shape) != Py_SIZE(stride)) {
    return false;
  }
  long long expected = 1;
  for (Py_ssize_t dim = Py_SIZE(shape); dim-- > 0;) {
    PyObject *size = PyTuple_GET_ITEM(shape, dim), *step = PyTuple_GET_ITEM(stride, dim);
    if (!PyLong_CheckExact(size) || !PyLong_CheckExact(step)) return false;
    if (PyLong_AsLongLong(step) != expected) return false;
    if (__builtin_mul_overflow(expected, PyLong_AsLongLong(size), &expected)) return false;
    if (expected <= 0) return false;
  }
  return true;
}

Ref shell(PyObject* layout, PyObject* local) {
  PyObject *shape = shape_of(layout), *stride = stride_of(layout);
  PyObject *offset = offset_of(layout), *dtype = dtype_of(layout);
  // PyTorch takes a third of its time to read what it would take by default.
  const bool is_default =
      PyLong_CheckExact(offset) && PyObject_Not(offset) && is_row_major(shape, stride);
  if (is_default && attribute(local, name::is_cpu) == Py_True) {
    if (call(default_dtype, {}) == dtype) return call(make_shell, {sharded_class, shape});
    return call(make_shell, {sharded_class, shape, Py_None, Py_None, Py_None, dtype});
  }
  Ref device = attribute(local, name::device);
  return call(make_shell, {sharded_class, shape, stride, offset, Py_None, dtype, strided, device});
}

// With a `base`, the results are its views.
Ref wrap(PyObject* local, PyObject* layouts, PyObject* base) {
  if (PyTuple_Check(layouts) || PyList_Check(layouts)) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(layouts);
    Ref results = PyTuple_Check(layouts) ? PyTuple_New(count) : PyList_New(count);
    for (Py_ssize_t i = 0; results && i < count; ++i) {
      Ref item = PySequence_GetItem(local, i);
      Ref result = item ? wrap(item, PySequence_Fast_GET_ITEM(layouts, i), base) : Ref();
      if (!result) return {};
      PySequence_Fast_ITEMS(results.get())[i] = result.release();
    }
    return results;
  }
  if (!is_layout(layouts)) return Py_NewRef(layouts);
  if (local == Py_None) return Py_NewRef(local);
  Ref result = shell(layouts, local);
  if (base && !call(share_storage, {result, base})) return {};
  return filled(std::move(result), local, layouts, base);
}

}  // namespace
