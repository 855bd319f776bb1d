#include "ledger.h"

#include <algorithm>
#include <cstring>

#include "summary.h"

namespace funcol {
namespace {

// The interned string, which lives as long as the process.
#define NAME(text) \
  ([] { static PyObject* name = PyUnicode_InternFromString(#text); return name; }())

constexpr std::uint32_t kOdd = 0x9E3779B1;

// These give borrowed references, and null for null.
PyObject* item(PyObject* dict, PyObject* key) {
  return dict ? PyDict_GetItemWithError(dict, key) : nullptr;
}

std::uint64_t number(PyObject* value) { return value ? PyLong_AsUnsignedLongLongMask(value) : 0; }

// The `_fields_` of a ctypes structure, which last as long as it does.
template <class Fields>
Fields* fields_of(PyObject* structure) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(structure, &buffer, PyBUF_WRITABLE) != 0) return nullptr;
  Fields* fields = buffer.len == sizeof(Fields) ? static_cast<Fields*>(buffer.buf) : nullptr;
  PyBuffer_Release(&buffer);
  if (fields == nullptr) PyErr_Format(PyExc_ValueError, "This structure does not fit.");
  return fields;
}

template <class Value>
bool read(PyObject* packed, Value& value) {
  char* bytes;
  Py_ssize_t length;
  if (PyBytes_AsStringAndSize(packed, &bytes, &length) != 0) return false;
  if (length != sizeof value) return PyErr_Format(PyExc_ValueError, "These bytes do not fit.");
  std::memcpy(&value, bytes, sizeof value);
  return true;
}

template <class Value>
PyObject* as_bytes(const Value& value) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&value), sizeof value);
}

// `weight_of` in ledger.py.
std::uint32_t weight_of(const Summary& summary) {
  std::uint32_t words[sizeof summary / 4];
  std::memcpy(words, &summary, sizeof words);
  std::uint64_t rest = 0;  // Modulo 2^32 - 5, a word's place is worth 5 of the one before it.
  for (int at = sizeof summary / 4; at-- > 0;) rest = rest * 5 + words[at];
  return static_cast<std::uint32_t>(rest % 0xFFFFFFFB);
}

PyObject* summarize(PyObject* capsule, PyObject* tensor) {
  Summary summary;
  return summarize_tensor(*TensorExchange::in(capsule), tensor, summary) ? as_bytes(summary)
                                                                         : decline();
}

enum Term { kLedger, kAccounts, kInPython, kExchange, kTensorType, kPlaced, kKept };

// `closure` has the arguments of `claimer`, as `Term` names them.
PyObject* claim(PyObject* closure, PyObject* const* args, Py_ssize_t count) {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "It takes value, ranks, what and beside.");
  const auto term = [=](Term place) { return PyTuple_GetItem(closure, place); };
  std::uint64_t* const clock = fields_of<std::uint64_t>(term(kLedger));
  if (clock == nullptr) return nullptr;
  PyObject *value = args[0], *account = item(term(kAccounts), args[1]);
  const bool is_tensor = reinterpret_cast<PyObject*>(Py_TYPE(value)) == term(kTensorType);
  Summary summary;
  bool is_usual = account != nullptr && *clock >= number(term(kPlaced));
  if (is_usual && is_tensor) {
    is_usual = summarize_tensor(*TensorExchange::in(term(kExchange)), value, summary);
  } else if (is_usual) {
    is_usual = PyFloat_CheckExact(value) && summarize_number(PyFloat_AsDouble(value), summary);
  }
  if (!is_usual) {
    if (!Owned(decline())) return nullptr;
    return PyObject_CallFunctionObjArgs(term(kInPython), value, args[1], args[2], args[3], nullptr);
  }

  Label label;
  Tally* const tally = fields_of<Tally>(account);
  if (tally == nullptr || !read(args[3], label)) return nullptr;
  const Owned packed(as_bytes(summary));
  const Owned entry(packed ? PyTuple_Pack(4, args[2], args[3], packed.get(), Py_None) : nullptr);
  const Owned append(entry ? PyObject_GetAttr(account, NAME(append)) : nullptr);
  if (!append || !Owned(PyObject_CallFunctionObjArgs(append.get(), entry.get(), nullptr))) {
    return nullptr;
  }
  const std::uint32_t weight = weight_of(summary);
  ++*clock;
  ++tally->count;
  tally->total += weight;
  if (summary.bits == 16) tally->coarse_until = tally->count + number(term(kKept));
  label.content = label.content * kOdd + weight;
  if (is_tensor) label.latest = *clock;
  return as_bytes(label);
}

PyMethodDef summarize_definition = {"summarize", summarize, METH_O,
                                    "summarize(tensor)\n\nIts summary, or None."};
PyMethodDef claim_definition = {"claim", as_method(claim), METH_FASTCALL,
                                "claim(value, ranks, what, beside)\n\n`Ledger.expect_equal`."};

bool is_usable(PyObject* capsule) {
  const TensorExchange* exchange = TensorExchange::in(capsule);
  return exchange != nullptr && exchange->is_usable();
}

}  // namespace

PyObject* make_summarizer(PyObject*, PyObject* capsule) {
  return is_usable(capsule) ? PyCFunction_New(&summarize_definition, capsule) : decline();
}

PyObject* make_claimer(PyObject*, PyObject* closure) {
  PyObject *ledger, *accounts, *in_python, *capsule, *type, *placed, *kept;
  if (!PyArg_ParseTuple(closure, "OO!OOOO!O!", &ledger, &PyDict_Type, &accounts, &in_python,
                        &capsule, &type, &PyLong_Type, &placed, &PyLong_Type, &kept)) {
    return nullptr;
  }
  return is_usable(capsule) ? PyCFunction_New(&claim_definition, closure) : decline();
}

PyObject* derive_label(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count == 0) return PyErr_Format(PyExc_TypeError, "derive takes a salt, and labels.");
  const auto salt = static_cast<std::uint32_t>(number(args[0]));
  if (PyErr_Occurred()) return nullptr;
  const auto mix = [](std::uint32_t& hash, std::uint32_t more) {
    const std::uint32_t product = (hash * 5 + more + 1) * kOdd;
    hash = product ^ (product >> 15);
  };
  Label derived{salt, salt, salt, 0, 0}, given;
  for (Py_ssize_t index = 1; index < count; ++index) {
    if (!read(args[index], given)) return nullptr;
    mix(derived.by_order, given.by_order);
    mix(derived.content, given.content);
    mix(derived.by_place, given.by_place);
    derived.is_opaque |= given.is_opaque;
    derived.latest = std::max(derived.latest, given.latest);
  }
  return as_bytes(derived);
}

Stamping::Stamping(PyObject* audit) { is_usual_ = audit == Py_None || begin(audit); }

bool Stamping::begin(PyObject* audit) {
  // As `Audit._describe_usual` has it.
  PyObject* usual = item(audit, NAME(usual));
  if (usual == nullptr || usual == Py_None) return false;
  const auto part = [=](int place) { return PyTuple_GetItem(usual, place); };
  PyObject *here = part(0), *ledger = part(1), *account = part(4);
  if (PyDict_Size(part(2)) != static_cast<Py_ssize_t>(number(part(3)))) return false;
  const Owned subject(PyObject_GetAttr(here, NAME(subject)));
  if (!subject) return false;
  std::uint64_t exact = 0;
  if (subject.get() != Py_None) {
    PyObject* ranks = PyTuple_GetItem(subject.get(), 1);
    if (PyObject_RichCompareBool(ranks, part(5), Py_EQ) != 1) return false;
    std::byte label[sizeof(Label)];
    if (!read(PyTuple_GetItem(subject.get(), 0), label)) return false;
    std::memcpy(&exact, label + number(part(6)), sizeof exact);
  }
  if (account != Py_None) {
    const Owned variables(PyObject_GenericGetDict(account, nullptr));
    const std::uint64_t* const clock = variables ? fields_of<std::uint64_t>(ledger) : nullptr;
    if (clock == nullptr || (tally_ = fields_of<Tally>(account)) == nullptr) return false;
    PyObject* mark = item(variables.get(), NAME(mark));
    if (tally_->count != number(PyTuple_GetItem(mark, 0))) {
      const auto has_some = [&](PyObject* key) {
        return PyObject_IsTrue(item(variables.get(), key)) != 0;
      };
      if (has_some(NAME(marks)) || has_some(NAME(unfinished))) return false;
      exact += tally_->total - number(PyTuple_GetItem(mark, 1));
      account_.reset(Py_NewRef(account));
      stamped_ = *tally_;
      stamped_.confirmed = *clock;
    }
  }
  stamp_ = exact * 0x9E3779B97F4A7C15;
  if (subject.get() == Py_None && !account_) return true;
  PyObject* turn = item(audit, NAME(turn));
  const Owned is_taken(PyObject_CallMethodObjArgs(turn, NAME(acquire), Py_False, nullptr));
  if (is_taken.get() == Py_True) turn_.reset(Py_NewRef(turn));
  return turn_ != nullptr;
}

bool Stamping::mark() {
  if (!account_) return true;
  tally_->confirmed = stamped_.confirmed;
  const Owned count(PyLong_FromUnsignedLongLong(stamped_.count));
  const Owned total(PyLong_FromUnsignedLongLong(stamped_.total));
  const Owned mark(count && total ? PyTuple_Pack(2, count.get(), total.get()) : nullptr);
  if (!mark || PyObject_SetAttr(account_.get(), NAME(mark), mark.get()) != 0) return false;
  // Another thread may have made claims meanwhile.
  if (tally_->count != stamped_.count) return true;
  return Owned(PyObject_CallMethodObjArgs(account_.get(), NAME(clear), nullptr)) != nullptr;
}

bool Stamping::end() {
  if (!turn_) return !PyErr_Occurred();
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  const Owned released(PyObject_CallMethodObjArgs(turn_.get(), NAME(release), nullptr));
  if (type != nullptr) PyErr_Restore(type, error, traceback);
  return !PyErr_Occurred();
}

}  // namespace funcol
