// Looking a call's program up and running it, as `execute` in _runtime/program.py does.

#pragma once

#include "key.h"
#include "labels.h"
#include "objects.h"
#include "wrap.h"

namespace {

enum Effect { kMakes, kViews, kUpdates, kComposes };

// A failure to look a call up is no fault of the call's, which Python then takes.
PyObject* declined() {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  return Py_NewRef(Py_NotImplemented);
}

// Owned, because a kernel may empty the table.
Ref look_up(PyObject* table, PyObject* key) {
  return key && !PyErr_Occurred() ? Py_XNewRef(PyDict_GetItemWithError(table, key)) : nullptr;
}

// Tells autograd's counters and the aliases of a write. `is_below` says that the dispatcher counts
// it for the tensor; otherwise the kernel, which ran above that layer, has for the local tensor.
bool note_write(PyObject* tensor, PyObject* local, bool is_below) {
  if (!is_a(tensor, sharded_class)) return true;
  if (!is_below && !call(increment_versions, {Ref(PyTuple_Pack(1, tensor))})) return false;
  if (field(Ref(PyObject_GenericGetDict(tensor, nullptr)), name::_memory)) {
    return call_method(tensor, name::_note_write);
  }
  return !is_below || call(increment_versions, {Ref(PyTuple_Pack(1, local))});
}

// Whether a write ahead of the dispatcher is checked and counted as one through it would be.
bool may_write(PyObject* tensor, PyObject* local) {
  return call_method(tensor, name::is_inference) == Py_False &&
         call_method(local, name::is_inference) == Py_False && call(skips_versions, {}) == Py_False;
}

// A call that is not below autograd has come by a shortcut. Only a method's may be for a view.
PyObject* execute(PyObject* program, Call& local, PyObject* args, PyObject* kwargs,
                  bool is_below, bool is_method = false) {
  if (!program || !PyTuple_Check(program) || PyTuple_GET_SIZE(program) != 5) return declined();
  PyObject *kernel = PyTuple_GET_ITEM(program, 0), *results = PyTuple_GET_ITEM(program, 1);
  PyObject *constants = PyTuple_GET_ITEM(program, 3), *step = PyTuple_GET_ITEM(program, 4);
  // A model's weights push a program out of the cache between two of its calls.
  __builtin_prefetch(reinterpret_cast<PyTupleObject*>(step)->ob_item + kIsUsual);
  const long effect = PyLong_AsLong(PyTuple_GET_ITEM(program, 2));
  if (effect == kComposes || PyTuple_GET_SIZE(args) == 0) return declined();
  PyObject *first = PyTuple_GET_ITEM(args, 0), *part = PyTuple_GET_ITEM(local.positional.get(), 0);
  if (effect == kUpdates && !is_below && !may_write(first, part)) return declined();
  const bool is_labelled = step != Py_None && attribute(local.ledger, name::is_on) == Py_True;
  if (is_labelled) {
    if (PyTuple_GET_ITEM(step, kIsUsual) != Py_True) return declined();
    __builtin_prefetch(PyTuple_GET_ITEM(step, kSalt));
    // A graph has to record the claims.
    const bool may_be_traced = is_below && local.values.size();
    if (may_be_traced && PyObject_IsTrue(call(count_modes, {}))) return declined();
  }
  Ref view;
  if (effect == kViews && !is_below) {
    // With gradients on, a later write may have autograd replay the view, as it was dispatched.
    if (is_method && call(grad_enabled, {}) == Py_False) view = shell_of_view(first, results);
    if (!view) return declined();
  } else if (effect == kViews && call(inference_enabled, {}) != Py_False &&
             call_method(first, name::is_inference) != Py_True) {
    return declined();  // Its shell has to be made outside inference mode.
  }

  Ref label;
  if (is_labelled && effect != kViews && !(label = label_call(step, local))) return nullptr;
  const bool is_as_given = constants == Py_None;
  Ref given = is_as_given ? Ref(Py_NewRef(local.positional.get())) : prepended(part, constants);
  PyObject* named = is_as_given ? local.named.get() : nullptr;
  Ref made = given ? carrying(label, step, kernel, given, named) : Ref();
  // A local tensor that lies differently in memory may not have this view, and needs a mirror.
  if (!made) return effect == kViews ? declined() : nullptr;
  Ref result;
  if (effect == kUpdates) {
    result = note_write(first, part, is_below) ? Py_NewRef(first) : nullptr;
  } else if (view) {
    result = filled(std::move(view), made, results, first);
  } else if (PyCallable_Check(results)) {
    result = call(results, {made, args, as_dict(kwargs)});
  } else {
    result = wrap(made, results, effect == kViews ? first : nullptr);
  }
  if (result && is_labelled && !label_results(result, label, step, local)) return nullptr;
  return result.release();
}

// What the dispatcher has brought here while a method was running on this thread.
struct Witness {
  int calls = 0;
  Ref arguments, program, result;
};
thread_local Witness* witness = nullptr;

// Whether a call may skip the dispatcher: nothing would see it there, and autograd has no work for
// its first operand. With gradients on, `refuses_grad` is set, for a look at the others.
bool may_skip_dispatcher(PyObject* args, bool& refuses_grad) {
  // A function mode would see the questions too.
  if (PyTuple_GET_SIZE(args) == 0 || call(function_mode, {}) != Py_False) return false;
  PyObject* first = PyTuple_GET_ITEM(args, 0);
  refuses_grad = call(grad_enabled, {}) != Py_False;
  if (refuses_grad && is_a(first, sharded_class)) {
    if (attribute(first, name::requires_grad) != Py_False) return false;
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(listeners); ++i) {
    Ref answer = call(PyTuple_GET_ITEM(listeners, i), {});
    if (!answer || PyObject_IsTrue(answer)) return false;
  }
  Ref level = attribute(forward_ad, name::_current_level);
  return level && PyLong_AsLong(level) < 0;
}

enum class Entry { kRun, kEnter, kShortcut };

// The three functions of these names in _runtime/compiled.py.
template <Entry kEntry>
PyObject* run(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (count != 3 || !programs || !PyTuple_Check(given[1])) {
    return PyErr_Format(PyExc_TypeError, "expected (op, args, kwargs), after configure()");
  }
  PyObject *args = given[1], *kwargs = given[2];
  Witness* const watching = witness;
  if (watching && kEntry != Entry::kRun) ++watching->calls;
  bool refuses_grad = false;
  if (kEntry == Entry::kShortcut && !may_skip_dispatcher(args, refuses_grad)) return declined();
  Ref record = look_up(records, Ref(PyLong_FromVoidPtr(given[0])));
  if (!record || !is_a(record, record_class)) return declined();
  if (kEntry != Entry::kRun && handler_of(record) != Py_None) {
    if (watching) ++watching->calls;  // What a handler runs is not all that it does.
    return declined();
  }
  Call local(record, is_pointwise_of(record) == Py_True, refuses_grad, args, kwargs);
  if (kEntry != Entry::kRun && local.has_data_mesh) return declined();
  Ref program = look_up(programs, local.key());
  PyObject* result = execute(program, local, args, kwargs, kEntry != Entry::kShortcut);
  if (watching && watching->calls == 1 && result && result != Py_NotImplemented) {
    watching->arguments = Py_BuildValue("(ON)", args, as_dict(kwargs).release());
    watching->program = std::move(program);
    watching->result = Py_NewRef(result);
  }
  return result;
}

}  // namespace
