// The claims and the labels of a usual call, as in _runtime/labels.py.

#pragma once

#include "key.h"
#include "objects.h"

#include <cstdint>
#include <vector>

namespace {

// The fields of a `Step`.
enum { kSalt, kRanks, kWhat, kIsUsual };

Ref label_of(PyObject* tensor) {
  Ref fields = PyObject_GenericGetDict(tensor, nullptr);
  Ref memory = field(fields, name::_memory), path = field(fields, name::_path);
  Ref label = memory ? attribute(memory, name::label) : field(fields, name::_label);
  if (!label && !memory) label = Py_NewRef(anonymous);
  return path && PyObject_IsTrue(path) ? call(derive, {path, label}) : std::move(label);
}

// Makes the call's claims.
Ref label_call(PyObject* step, const Call& local) {
  std::vector<Ref> labels;
  std::vector<PyObject*> given{PyTuple_GET_ITEM(step, kSalt)};
  bool is_kept = !PyObject_IsTrue(given[0]);
  for (PyObject* tensor : local.sharded) {
    given.push_back(labels.emplace_back(label_of(tensor)));
    if (!given.back()) return {};
    is_kept = is_kept && PyObject_RichCompareBool(given[1], given.back(), Py_EQ) == 1;
  }
  Ref label = is_kept ? labels[0].release()
                      : PyObject_Vectorcall(derive, given.data(), given.size(), nullptr);
  for (PyObject* value : local.values) {
    PyObject* claim[] = {local.ledger, value, PyTuple_GET_ITEM(step, kRanks),
                         PyTuple_GET_ITEM(step, kWhat), label};
    if (label) label = PyObject_VectorcallMethod(name::expect_equal, claim, 5, nullptr);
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

bool label_view(PyObject* view, PyObject* base, PyObject* step, Py_ssize_t index) {
  const Ref before = field(Ref(PyObject_GenericGetDict(base, nullptr)), name::_path);
  std::uint32_t path = before ? PyLong_AsUnsignedLong(before) : 0;
  if (const auto salt = PyLong_AsUnsignedLong(PyTuple_GET_ITEM(step, kSalt))) {
    path = path * 31 + salt + index;
  }
  Ref fields = PyObject_GenericGetDict(view, nullptr), number = PyLong_FromUnsignedLong(path);
  return fields && number && PyDict_SetItem(fields, name::_path, number) == 0;
}

// With a `base`, the results are its views, and `label` is not needed.
bool label_results(PyObject* result, PyObject* label, PyObject* step, PyObject* base) {
  if (is_a(result, sharded_class)) {
    return base ? label_view(result, base, step, 0) : relabel(result, label);
  }
  if (!PyTuple_Check(result) && !PyList_Check(result)) return true;
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(result); ++index) {
    PyObject* tensor = PySequence_Fast_GET_ITEM(result, index);
    if (!is_a(tensor, sharded_class)) continue;
    const bool is_done = base ? label_view(tensor, base, step, index)
                              : relabel(tensor, call(derive, {Ref(PyLong_FromSsize_t(index)), label}));
    if (!is_done) return false;
  }
  return true;
}

// Calls `kernel`, whose collectives carry what has `label`. One of PyTorch's makes none.
Ref carrying(PyObject* label, PyObject* step, PyObject* kernel, PyObject* args, PyObject* kwargs) {
  if (!label || PyCFunction_Check(kernel)) return PyObject_Call(kernel, args, kwargs);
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
