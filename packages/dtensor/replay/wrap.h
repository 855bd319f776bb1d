// Making DTensors of local results, as Sharded._wrap and Sharded._view do.

#pragma once

#include "objects.h"

#include <utility>

namespace {

// Makes `view` an alias of `base`, as Sharded._view does. A shortcut's view is loose: autograd does
// not know of it; see Sharded._note_write.
bool link_view(PyObject* view, PyObject* view_fields, PyObject* base, Way way) {
  Ref base_fields = PyObject_GenericGetDict(base, nullptr);
  if (!base_fields || !call(share_storage, {view, base})) return false;
  Ref memory = Py_XNewRef(field(base_fields, name::memory));
  if (!memory) memory = PyObject_CallMethodNoArgs(base, name::shared_memory);
  if (!memory || PyDict_SetItem(view_fields, name::memory, memory) < 0) return false;
  PyObject* owner = field(base_fields, name::owner);
  if (way == Way::kDispatcher) return !owner || PyDict_SetItem(view_fields, name::owner, base) == 0;
  Ref loose = attribute(memory, name::loose);
  if (!loose || !PyList_CheckExact(loose.get())) return false;
  if (Py_ssize_t count = PyList_GET_SIZE(loose.get()); count % 64 == 63) {
    while (count-- > 0) {
      const bool dead = call(PyList_GET_ITEM(loose.get(), count), {}) == Py_None;
      if (dead && PySequence_DelItem(loose, count) < 0) return false;
    }
  }
  Ref weak = PyWeakref_NewRef(view, nullptr);
  return weak && PyList_Append(loose, weak) == 0 &&
         PyDict_SetItem(view_fields, name::owner, owner ? owner : base) == 0;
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
    if ((expected *= PyLong_AsLongLong(size)) <= 0) return false;
  }
  return true;
}

Ref shell(PyObject* layout, PyObject* local) {
  Ref shape = attribute(layout, name::shape);
  Ref stride = shape ? attribute(layout, name::stride) : Ref();
  Ref offset = stride ? attribute(layout, name::offset) : Ref();
  Ref dtype = offset ? attribute(layout, name::dtype) : Ref();
  if (!dtype) return {};
  // PyTorch takes a third of its time to read strides and an offset.
  const bool is_default = PyObject_Not(offset) == 1 && is_row_major(shape, stride);
  return call(make_shell, {sharded_class, shape, is_default ? Py_None : stride.get(),
                           is_default ? Py_None : offset.get(), Py_None, dtype, strided,
                           attribute(local, name::device)});
}

// `layouts` is a layout, a tuple of them, or None for a result that stays plain.
Ref wrap(PyObject* local, PyObject* layouts, PyObject* base, Way way) {
  if (layouts == Py_None || local == Py_None) return Py_NewRef(local);
  if (PyTuple_Check(layouts)) {
    const Py_ssize_t count = PyTuple_GET_SIZE(layouts);
    Ref results = PyTuple_New(count);
    for (Py_ssize_t i = 0; results && i < count; ++i) {
      Ref item = PySequence_GetItem(local, i);
      Ref result = item ? wrap(item, PyTuple_GET_ITEM(layouts, i), base, way) : Ref();
      if (!result) return {};
      PyTuple_SET_ITEM(results.get(), i, result.release());
    }
    return results;
  }
  Ref result = shell(layouts, local);
  Ref fields = result ? PyObject_GenericGetDict(result, nullptr) : nullptr;
  const bool done = fields && PyDict_SetItem(fields, name::local, local) == 0 &&
                    PyDict_SetItem(fields, name::layout, layouts) == 0 &&
                    (base == nullptr || link_view(result, fields, base, way));
  return done ? std::move(result) : Ref();
}

}  // namespace
