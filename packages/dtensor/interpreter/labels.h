// The claims and the labels of a usual call, as in _runtime/steps.py.

#pragma once

#include "key.h"
#include "objects.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {

// The fields of a `Step`.
enum { kSalt, kRanks, kWhat, kIsUsual, kMaySend };

// `Fields` in funcol's _agreement/labels.py, whose `derive` is a new label and then each `mix`.
struct Label {
  explicit Label(std::uint32_t salt) : hashes{salt, salt, salt} {}

  void mix(const Label& operand) {
    for (int at = 0; at < 3; ++at) {
      const std::uint32_t product = (hashes[at] * 5 + operand.hashes[at] + 1) * 0x9E3779B1;
      hashes[at] = product ^ (product >> 15);
    }
    is_opaque |= operand.is_opaque;
    latest = std::max(latest, operand.latest);
  }

  Label derived(std::uint32_t salt) const {
    Label result(salt);
    result.mix(*this);
    return result;
  }

  bool read(PyObject* packed) {
    const bool fits = packed && PyBytes_Check(packed) && PyBytes_GET_SIZE(packed) == sizeof *this;
    if (fits) std::memcpy(this, PyBytes_AS_STRING(packed), sizeof *this);
    if (!fits && !PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "This is no label.");
    return fits;
  }

  Ref packed() const {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(this), sizeof *this);
  }

  std::uint32_t hashes[3], is_opaque = 0;
  std::uint64_t latest = 0;
};

std::uint32_t number(PyObject* value) { return value ? PyLong_AsUnsignedLong(value) : 0; }

bool label_of(Call& local, std::size_t operand, Label& label) {
  PyObject *fields = local.sharded[operand], *memory = local.memories[operand];
  const Ref own = memory ? attribute(memory, name::label) : field(fields, name::_label);
  if ((own || memory) && !label.read(own)) return false;
  const std::uint32_t path = memory ? number(field(fields, name::_path)) : 0;
  if (path) label = label.derived(path);
  return true;
}

// Makes the call's claims.
Ref label_call(PyObject* step, Call& local) {
  Label first(0);
  if (!label_of(local, 0, first)) return {};
  const std::uint32_t salt = number(PyTuple_GET_ITEM(step, kSalt));
  Label derived = first.derived(salt);
  bool is_kept = salt == 0;
  for (std::size_t at = 1; at < local.sharded.size(); ++at) {
    Label operand(0);
    if (!label_of(local, at, operand)) return {};
    is_kept = is_kept && std::memcmp(&operand, &first, sizeof first) == 0;
    derived.mix(operand);
  }
  Ref label = (is_kept ? first : derived).packed();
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
  const Ref layout = field(base, name::_layout);
  const std::uint32_t salt = number(PyTuple_GET_ITEM(step, kSalt));
  std::uint32_t path = number(field(base, name::_path));
  if (salt && field(fields, name::_layout) != layout.get()) path = path * 31 + salt + index;
  const Ref value = PyLong_FromUnsignedLong(path);
  return fields && value && PyDict_SetItem(fields, name::_path, value) == 0;
}

// With no `label`, the results are views of the first operand.
bool label_results(PyObject* result, PyObject* label, PyObject* step, Call& local) {
  if (is_a(result, sharded_class)) {
    return label ? relabel(result, label) : label_view(result, local, step, 0);
  }
  if (!PyTuple_Check(result) && !PyList_Check(result)) return true;
  Label of_all(0);
  if (label && !of_all.read(label)) return false;
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(result); ++index) {
    PyObject* tensor = PySequence_Fast_GET_ITEM(result, index);
    if (!is_a(tensor, sharded_class)) continue;
    const Ref own = label ? of_all.derived(index).packed() : Ref();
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
