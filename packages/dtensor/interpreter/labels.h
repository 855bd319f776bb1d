// The claims and the labels of a usual call, as in _runtime/steps.py.

#pragma once

#include "key.h"
#include "objects.h"

#include <algorithm>
#include <cstdint>

namespace {

// The fields of a `Step`.
enum { kSalt, kRanks, kWhat, kIsUsual, kMaySend };

Ref label_of(PyObject* fields) {
  const Ref memory = field(fields, name::_memory);
  if (!memory) {
    Ref label = field(fields, name::_label);
    return label ? label.release() : Py_NewRef(anonymous);
  }
  Ref label = attribute(memory, name::label), path = field(fields, name::_path);
  return path && PyObject_IsTrue(path) ? call(derive, {path, label}) : std::move(label);
}

// Makes the call's claims.
Ref label_call(PyObject* step, Call& local) {
  Refs given;
  given.add(Py_NewRef(PyTuple_GET_ITEM(step, kSalt)));
  for (PyObject* fields : local.sharded) {
    Ref label = label_of(fields);
    if (!label) return {};
    given.add(std::move(label));
  }
  const auto is_the_first = [&](PyObject* label) {
    return PyObject_RichCompareBool(label, given[1], Py_EQ) == 1;
  };
  const bool is_kept =
      !PyObject_IsTrue(given[0]) && std::all_of(given.begin() + 1, given.end(), is_the_first);
  Ref label = is_kept ? Py_NewRef(given[1])
                      : PyObject_Vectorcall(derive, given.begin(), given.size(), nullptr);
  for (PyObject* value : local.values) {
    PyObject* claim[] = {local.ledger, value, PyTuple_GET_ITEM(step, kRanks),
                         PyTuple_GET_ITEM(step, kWhat), label};
    if (label) label = PyObject_VectorcallMethod(name::claim, claim, 5, nullptr);
  }
  return label;
}

bool relabel(PyObject* tensor, PyObject* label) {
  Ref fields = label ? PyObject_GenericGetDict(tensor, nullptr) : nullptr;
  if (Ref memory = field(fields, name::_memory)) {
    return PyObject_SetAttr(memory, name::label, label) == 0;
  }
  return fields && PyDict_SetItem(fields, name::_label, label) == 0;
}

bool label_view(PyObject* view, Call& local, PyObject* step, Py_ssize_t index) {
  Ref fields = PyObject_GenericGetDict(view, nullptr);
  PyObject* base = local.sharded[0];
  const Ref before = field(base, name::_path), layout = field(base, name::_layout);
  std::uint32_t path = before ? PyLong_AsUnsignedLong(before) : 0;
  const auto salt = PyLong_AsUnsignedLong(PyTuple_GET_ITEM(step, kSalt));
  if (salt && field(fields, name::_layout) != layout.get()) path = path * 31 + salt + index;
  Ref number = PyLong_FromUnsignedLong(path);
  return fields && number && PyDict_SetItem(fields, name::_path, number) == 0;
}

// With no `label`, the results are views of the first operand.
bool label_results(PyObject* result, PyObject* label, PyObject* step, Call& local) {
  if (is_a(result, sharded_class)) {
    return label ? relabel(result, label) : label_view(result, local, step, 0);
  }
  if (!PyTuple_Check(result) && !PyList_Check(result)) return true;
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(result); ++index) {
    PyObject* tensor = PySequence_Fast_GET_ITEM(result, index);
    if (!is_a(tensor, sharded_class)) continue;
    const Ref own = label ? call(derive, {Ref(PyLong_FromSsize_t(index)), label}) : Ref();
    if (!(label ? relabel(tensor, own) : label_view(tensor, local, step, index))) return false;
  }
  return true;
}

// Calls `kernel`, whose collectives carry what has `label`.
Ref carrying(PyObject* label, PyObject* step, PyObject* kernel, PyObject* args, PyObject* kwargs) {
  if (!label || PyTuple_GET_ITEM(step, kMaySend) != Py_True) {
    return PyObject_Call(kernel, args, kwargs);
  }
  Ref outer = attribute(here, name::subject);
  Ref subject = outer ? PyTuple_Pack(2, label, PyTuple_GET_ITEM(step, kRanks)) : nullptr;
  if (!subject || PyObject_SetAttr(here, name::subject, subject) < 0) return {};
  Ref made = PyObject_Call(kernel, args, kwargs);
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  if (PyObject_SetAttr(here, name::subject, outer) < 0) made = Ref();
  if (type) PyErr_Restore(type, error, traceback);
  return made;
}

}  // namespace
