// A call's key and its local arguments, as `key_of` and `unwrap` in _runtime/program.py give them.

#pragma once

#include "objects.h"

#include <utility>

namespace {

class Call {
 public:
  // `tag` is the operator's record, or a method. With `refuses_grad`, no operand may require one.
  Call(PyObject* tag, bool is_pointwise, bool refuses_grad, PyObject* args, PyObject* kwargs)
      : is_pointwise_(is_pointwise), refuses_grad_(refuses_grad) {
    parts_.add({});  // The rank and the default dtype wait for `key`, as the call may be declined.
    parts_.add(Py_NewRef(tag));
    parts_.add({});
    positional = unwrap_items(args, PyTuple_New(PyTuple_GET_SIZE(args)));
    if (kwargs && PyDict_Check(kwargs) && PyDict_GET_SIZE(kwargs)) named = unwrap_values(kwargs);
  }

  // Null if the call is one for Python. A method's key also tells of a data mesh.
  Ref key(bool is_method = false) {
    if (is_method && has_data_mesh) add(Py_NewRef(Py_Ellipsis));
    if (declined_) return {};
    ledger = attribute(here, name::ledger);
    parts_[0] = ledger != Py_None ? attribute(ledger, name::rank).release() : nullptr;
    parts_[2] = call(default_dtype, {}).release();
    Ref key = parts_[0] && parts_[2] ? PyTuple_New(parts_.size()) : nullptr;
    for (std::size_t i = 0; key && i < parts_.size(); ++i) {
      PyTuple_SET_ITEM(key.get(), i, std::exchange(parts_[i], nullptr));
    }
    return key;
  }

  Ref positional, named, ledger;
  Refs sharded;   // The attributes of each DTensor.
  Refs memories;  // The `_memory` of each, or null.
  Refs values;    // The plain tensors and the floats.
  bool has_data_mesh = false;

 private:
  Ref decline() {
    declined_ = true;
    return {};
  }

  void add(Ref part) {
    if (part) {
      parts_.add(std::move(part));
    } else {
      decline();
    }
  }

  Ref unwrap(PyObject* arg) {
    if (declined_) return {};
    if (is_a(arg, sharded_class)) return unwrap_sharded(arg);
    if (PyList_Check(arg) || PyTuple_Check(arg)) return unwrap_list(arg);
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(arg));
    if (PyLong_CheckExact(arg) || arg == Py_None) {
      add(Py_NewRef(arg));
    } else if (PyObject_TypeCheck(arg, reinterpret_cast<PyTypeObject*>(tensor_class))) {
      describe_plain(arg);
      values.add(Py_NewRef(arg));
    } else if (PyFloat_CheckExact(arg)) {
      values.add(Py_NewRef(arg));
      add(Py_NewRef(type));
      if (!is_pointwise_) add(call_method(arg, name::hex));
    } else if (PySlice_Check(arg)) {  // Only an index has one.
      add(Py_NewRef(type));
      const auto* slice = reinterpret_cast<PySliceObject*>(arg);
      for (PyObject* bound : {slice->start, slice->stop, slice->step}) {
        add(bound == Py_None || PyLong_CheckExact(bound) ? Py_NewRef(bound) : nullptr);
      }
    } else if (type == generator_class) {
      add(Py_NewRef(type));
    } else if (Py_TYPE(arg)->tp_flags & Py_TPFLAGS_HEAPTYPE) {
      return decline();  // It may be a symbol, whose value hashing would fix.
    } else {
      add(Py_NewRef(type));
      add(Py_NewRef(arg));
    }
    return Py_NewRef(arg);
  }

  Ref unwrap_sharded(PyObject* tensor) {
    if (refuses_grad_ && attribute(tensor, name::requires_grad) != Py_False) return decline();
    Ref fields = PyObject_GenericGetDict(tensor, nullptr);
    Ref local = field(fields, name::_local_tensor);
    if (!local || !is_a(local, tensor_class) || field(fields, name::_mirror)) return decline();
    if (field(fields, name::_is_doubted) == Py_True) return decline();
    Ref memory = field(fields, name::_memory);
    if (memory) {
      // A write to a mirror may have yet to reach this tensor.
      Ref mirrors = attribute(memory, name::exposed_mirrors);
      if (!mirrors || PyObject_IsTrue(mirrors)) return decline();
    }
    add(field(fields, name::_layout));
    if (field(fields, name::_data_mesh)) has_data_mesh = true;
    sharded.add(std::move(fields));
    memories.add(std::move(memory));
    return local;
  }

  void describe_plain(PyObject* tensor) {
    const bool is_plain = is_a(tensor, tensor_class) || is_a(tensor, parameter_class);
    if (!is_plain || call(is_ordinary, {tensor}) != Py_True) return add(nullptr);
    Ref shape = attribute(tensor, name::shape), stride = call_method(tensor, name::stride);
    Ref dtype = attribute(tensor, name::dtype);
    add(dtype ? PyTuple_Pack(3, shape.get(), stride.get(), dtype.get()) : nullptr);
    if (attribute(tensor, name::requires_grad) != Py_False) {
      if (refuses_grad_ || !call(keep_gradient_plain, {tensor})) decline();
    }
  }

  Ref unwrap_list(PyObject* list) {
    // A copy, since Python runs meanwhile, and another thread may change a list.
    Ref items = PySequence_Tuple(list);
    if (!items || depth_ == kDeepest) return decline();
    add(Py_NewRef(PyList_Check(list) ? &PyList_Type : &PyTuple_Type));
    add(PyLong_FromSsize_t(PyTuple_GET_SIZE(items.get())));
    ++depth_;
    Ref local = unwrap_items(items, PyList_New(PyTuple_GET_SIZE(items.get())));
    --depth_;
    return local;
  }

  // Fills `local`, a new list or tuple.
  Ref unwrap_items(PyObject* items, Ref local) {
    for (Py_ssize_t i = 0; local && i < PyTuple_GET_SIZE(items); ++i) {
      Ref item = unwrap(PyTuple_GET_ITEM(items, i));
      if (!item) return decline();
      PySequence_Fast_ITEMS(local.get())[i] = item.release();
    }
    return local ? std::move(local) : decline();
  }

  Ref unwrap_values(PyObject* kwargs) {
    Ref local = PyDict_New();
    PyObject *keyword, *value;
    for (Py_ssize_t at = 0; local && PyDict_Next(kwargs, &at, &keyword, &value);) {
      add(Py_NewRef(keyword));
      Ref item = unwrap(value);
      if (!item || PyDict_SetItem(local, keyword, item) < 0) return decline();
    }
    return local ? std::move(local) : decline();
  }

  static constexpr int kDeepest = 2;  // A method may be given any list, even one that holds itself.
  Refs parts_;
  bool is_pointwise_, refuses_grad_, declined_ = false;
  int depth_ = 0;
};

}  // namespace
