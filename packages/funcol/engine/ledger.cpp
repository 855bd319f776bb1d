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

bool set(PyObject* dict, PyObject* key, std::uint64_t value) {
  const Owned made(PyLong_FromUnsignedLongLong(value));
  return made && PyDict_SetItem(dict, key, made.get()) == 0;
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
  std::uint64_t rest = 0;
  for (int at = sizeof summary / 4; at-- > 0;) rest = (rest << 32 | words[at]) % 0xFFFFFFFB;
  return static_cast<std::uint32_t>(rest);
}

PyObject* summarize(PyObject* capsule, PyObject* tensor) {
  Summary summary;
  return summarize_tensor(*TensorExchange::in(capsule), tensor, summary) ? as_bytes(summary)
                                                                         : decline();
}

// `closure` has the arguments of `claimer`.
PyObject* claim(PyObject* closure, PyObject* const* args, Py_ssize_t count) {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "It takes value, ranks, what and beside.");
  PyObject *ledger = PyTuple_GetItem(closure, 0), *value = args[0];
  const std::uint64_t clock = number(item(ledger, NAME(clock))) + 1;
  PyObject* found = item(item(ledger, NAME(accounts)), args[1]);
  const bool is_tensor = reinterpret_cast<PyObject*>(Py_TYPE(value)) == PyTuple_GetItem(closure, 3);
  Summary summary;
  bool is_usual = found != nullptr && clock > number(PyTuple_GetItem(closure, 4));
  if (is_usual && is_tensor) {
    is_usual = summarize_tensor(*TensorExchange::in(PyTuple_GetItem(closure, 2)), value, summary);
  } else if (is_usual) {
    is_usual = PyFloat_CheckExact(value) && summarize_number(PyFloat_AsDouble(value), summary);
  }
  if (!is_usual) {
    if (!Owned(decline())) return nullptr;
    PyObject* in_python = PyTuple_GetItem(closure, 1);
    return PyObject_CallFunctionObjArgs(in_python, value, args[1], args[2], args[3], nullptr);
  }

  Label label;
  if (!read(args[3], label)) return nullptr;
  const Owned account(PyObject_GenericGetDict(found, nullptr)), packed(as_bytes(summary));
  const Owned entry(account && packed ? PyTuple_Pack(4, args[2], args[3], packed.get(), Py_None)
                                      : nullptr);
  PyObject* append = entry ? item(account.get(), NAME(append)) : nullptr;
  if (!append || !Owned(PyObject_CallFunctionObjArgs(append, entry.get(), nullptr))) return nullptr;
  const std::uint32_t weight = weight_of(summary);
  const auto add = [&](PyObject* key, std::uint64_t more) {
    return set(account.get(), key, number(item(account.get(), key)) + more);
  };
  if (!add(NAME(count), 1) || !add(NAME(total), weight) || !set(ledger, NAME(clock), clock)) {
    return nullptr;
  }
  if (summary.bits == 16) {
    const std::uint64_t made = number(item(account.get(), NAME(count)));
    const std::uint64_t kept = number(PyTuple_GetItem(closure, 5));
    if (!set(account.get(), NAME(coarse_until), made + kept)) return nullptr;
  }
  label.content = label.content * kOdd + weight;
  if (is_tensor) label.latest = clock;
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
  PyObject *ledger, *in_python, *capsule, *type, *placed, *kept;
  if (!PyArg_ParseTuple(closure, "O!OOOO!O!", &PyDict_Type, &ledger, &in_python, &capsule, &type,
                        &PyLong_Type, &placed, &PyLong_Type, &kept)) {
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
  PyObject *here = PyTuple_GetItem(usual, 0), *ledger = PyTuple_GetItem(usual, 1);
  const auto opened = static_cast<Py_ssize_t>(number(PyTuple_GetItem(usual, 2)));
  if (PyDict_Size(item(ledger, NAME(accounts))) != opened) return false;
  PyObject* account = PyTuple_GetItem(usual, 3);
  const Owned subject(PyObject_GetAttr(here, NAME(subject)));
  if (!subject) return false;
  std::uint64_t exact = 0;
  if (subject.get() != Py_None) {
    PyObject* ranks = PyTuple_GetItem(subject.get(), 1);
    if (PyObject_RichCompareBool(ranks, PyTuple_GetItem(usual, 4), Py_EQ) != 1) return false;
    std::byte label[sizeof(Label)];
    if (!read(PyTuple_GetItem(subject.get(), 0), label)) return false;
    std::memcpy(&exact, label + number(PyTuple_GetItem(usual, 5)), sizeof exact);
  }
  if (account != Py_None) {
    PyObject *count = item(account, NAME(count)), *total = item(account, NAME(total));
    PyObject* mark = item(account, NAME(mark));
    if (number(count) != number(PyTuple_GetItem(mark, 0))) {
      const auto has_some = [=](PyObject* key) { return PyObject_IsTrue(item(account, key)) != 0; };
      if (has_some(NAME(marks)) || has_some(NAME(unfinished))) return false;
      exact += number(total) - number(PyTuple_GetItem(mark, 1));
      clock_.reset(Py_NewRef(item(ledger, NAME(clock))));
      account_.reset(Py_NewRef(account));
      mark_.reset(PyTuple_Pack(2, count, total));
      if (!mark_) return false;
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
  PyObject* account = account_.get();
  if (account == nullptr) return true;
  // Another thread may have made claims meanwhile.
  const bool is_all = number(item(account, NAME(count))) == number(PyTuple_GetItem(mark_.get(), 0));
  if (is_all && !Owned(PyObject_CallNoArgs(item(account, NAME(clear))))) return false;
  return PyDict_SetItem(account, NAME(mark), mark_.get()) == 0 &&
         PyDict_SetItem(account, NAME(confirmed), clock_.get()) == 0;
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
