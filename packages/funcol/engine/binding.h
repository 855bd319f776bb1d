// What the parts of the module `funcol._engine` share.
#pragma once

#include "stable_abi.h"

#include <cstdint>
#include <memory>

namespace funcol {

struct Release {
  // At interpreter exit, a daemon thread that asks for the GIL is unwound without getting it.
  void operator()(PyObject* object) const {
    if (Py_IsInitialized()) Py_DECREF(object);
  }
};
using Owned = std::unique_ptr<PyObject, Release>;

using FastFunction = PyObject* (*)(PyObject* self, PyObject* const* args, Py_ssize_t count);

inline PyCFunction as_method(FastFunction function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// An error in a question is left for the ordinary way to meet again. Ctrl-C would not come again.
inline PyObject* decline() {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  return Py_NewRef(Py_None);
}

// Where a result goes. A small one is made while this rank's part travels to the peers, and its
// collective keeps the GIL unless it has to wait for long.
struct Target {
  void* address = nullptr;
  // Makes the result and sets `address`, or else sets an error and returns false.
  bool (*make)(Target& self) = nullptr;
};

// `Channel.run`, with the addresses unpacked.
PyObject* run_plan(PyObject* channel, PyObject* plan, const void* source, Target& target,
                   PyObject* watch, PyObject* context, std::uint64_t stamp);

// `Channel.repeater`.
PyObject* make_repeater(PyObject* channel, PyObject* args);

// `claimer`, `summarizer` and `derive`.
PyObject* make_claimer(PyObject* module, PyObject* closure);
PyObject* make_summarizer(PyObject* module, PyObject* capsule);
PyObject* derive_label(PyObject* module, PyObject* const* args, Py_ssize_t count);

}  // namespace funcol
