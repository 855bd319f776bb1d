// Repeats a collective that Python has made before, with no Python frame on the way.
//
// It decides nothing. Python lists the conditions under which the ordinary way would come straight
// to the channel, and has left the plan in the group's table of calls. On any doubt the answer is
// None, before anything is sent, and the caller takes the ordinary way.

#include <algorithm>
#include <vector>

#include "binding.h"
#include "ledger.h"
#include "tensor_view.h"

namespace funcol {
namespace {

Owned keep(PyObject* object) { return Owned(Py_XNewRef(object)); }
Owned name(const char* text) { return Owned(PyUnicode_InternFromString(text)); }

// Takes a new reference. A failed call gives null, and so counts as a doubt.
bool is_false(PyObject* answer) {
  const Owned owned(answer);
  return answer == Py_False || (answer != nullptr && PyObject_IsTrue(answer) == 0);
}

bool are_equal(PyObject* one, PyObject* other) {
  return one == other || (one && other && PyObject_RichCompareBool(one, other, Py_EQ) == 1);
}

// A variable in a Python namespace, and the value that it must have.
struct Setting {
  Owned variables, key, value;
};

// A `Call`, and what it was found by. Other threads may replace it, so a run holds its own share.
struct Known {
  Owned request, dtype, call, plan, allocate;
  std::vector<std::int64_t> shape;
  bool is_small;
};

// Up to here, making the result takes about as long as the collective.
constexpr long long kSmallBytes = 32 * 1024;

struct Result : Target {
  PyObject* allocate;
  const TensorExchange* exchange;
  // Not `Owned`: a dying tensor takes the GIL anew, which may unwind a daemon thread.
  PyObject* tensor = nullptr;

  static bool fill_in(Target& target) {
    auto& self = static_cast<Result&>(target);
    TensorView view;
    self.tensor = PyObject_CallNoArgs(self.allocate);
    if (self.tensor == nullptr || self.exchange->view(self.tensor, &view) != 0) return false;
    self.address = view.address();
    return true;
  }
};

struct Repeater {
  Owned channel, group, calls, watch, fail, audit, settle, layout, grad_enabled;
  const TensorExchange* exchange;
  std::vector<Owned> types, listeners, marks;
  std::vector<Setting> settings;
  std::shared_ptr<const Known> latest;  // A model's layers make the same call one after another.
  const Owned requires_grad_name = name("requires_grad"), dtype_name = name("dtype");
  const Owned plan_name = name("plan"), allocate_name = name("allocate");
  const Owned begun_name = name("begun"), result_bytes_name = name("result_bytes");

  bool is_unobserved(PyObject* tensor) const {
    const auto is_its_type = [=](const Owned& type) {
      return type.get() == reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    };
    if (std::none_of(types.begin(), types.end(), is_its_type)) return false;
    for (const auto& [variables, key, value] : settings) {
      PyObject* present = PyDict_GetItemWithError(variables.get(), key.get());
      if (!are_equal(present, value.get())) return false;
    }
    for (const Owned& listener : listeners) {
      if (!is_false(PyObject_CallNoArgs(listener.get()))) return false;
    }
    // The tensor is asked last, because a mode would hear the questions.
    for (const Owned& mark : marks) {
      if (!is_false(PyObject_CallFunctionObjArgs(mark.get(), tensor, nullptr))) return false;
    }
    return is_false(PyObject_GetAttr(tensor, requires_grad_name.get())) ||
           (!PyErr_Occurred() && is_false(PyObject_CallNoArgs(grad_enabled.get())));
  }

  // Looks up `(request, dtype, shape, layout)`, as `Group.run` does.
  std::shared_ptr<const Known> find(PyObject* request, PyObject* dtype, const TensorView& view) {
    const std::int64_t *const first = view.shape, *const last = first + view.ndim;
    if (latest && latest->dtype.get() == dtype &&
        std::equal(first, last, latest->shape.begin(), latest->shape.end()) &&
        are_equal(latest->request.get(), request)) {
      return latest;
    }
    std::vector<std::int64_t> lengths(first, last);
    const Owned shape(PyErr_Occurred() ? nullptr : PyTuple_New(view.ndim));
    for (int dim = 0; shape && dim < view.ndim; ++dim) {
      PyObject* length = PyLong_FromLongLong(lengths[dim]);
      if (length == nullptr || PyTuple_SetItem(shape.get(), dim, length) != 0) return nullptr;
    }
    const Owned key(shape ? PyTuple_Pack(4, request, dtype, shape.get(), layout.get()) : nullptr);
    Owned call = keep(key ? PyDict_GetItemWithError(calls.get(), key.get()) : nullptr);
    Owned allocate(call ? PyObject_GetAttr(call.get(), allocate_name.get()) : nullptr);
    if (!allocate || allocate.get() == Py_None) return nullptr;
    Owned plan(PyObject_GetAttr(call.get(), plan_name.get()));
    const Owned bytes(plan ? PyObject_GetAttr(call.get(), result_bytes_name.get()) : nullptr);
    if (!bytes) return nullptr;
    const bool is_small = PyLong_AsLongLong(bytes.get()) <= kSmallBytes;
    return latest = std::make_shared<const Known>(Known{keep(request), keep(dtype), std::move(call),
                                                        std::move(plan), std::move(allocate),
                                                        std::move(lengths), is_small});
  }

  bool count_as_begun() const {
    const Owned before(PyObject_GetItem(group.get(), begun_name.get()));
    const Owned after(before ? PyLong_FromLongLong(PyLong_AsLongLong(before.get()) + 1) : nullptr);
    return after && PyDict_SetItem(group.get(), begun_name.get(), after.get()) == 0;
  }

  // Calls `fail(call, error)`, where no error stands for calls that differ.
  PyObject* report_failure(PyObject* call) const {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    const Owned owned[] = {Owned(type), Owned(error), Owned(traceback)};
    if (traceback != nullptr) PyException_SetTraceback(error, traceback);
    return PyObject_CallFunctionObjArgs(fail.get(), call, error ? error : Py_None, nullptr);
  }

  PyObject* run(PyObject* request, PyObject* tensor) {
    const Owned dtype(is_unobserved(tensor) ? PyObject_GetAttr(tensor, dtype_name.get()) : nullptr);
    TensorView source;
    if (!dtype || exchange->view(tensor, &source) != 0) return decline();
    if (!source.is_contiguous_on_cpu() || source.is_complex()) return decline();
    const auto known = find(request, dtype.get(), source);
    if (!known) return decline();
    Stamping stamping(audit.get());
    if (!stamping.is_usual()) return decline();
    PyObject* const result = carry_out(*known, tensor, source, stamping);
    if (stamping.end()) return result;
    Py_XDECREF(result);
    return nullptr;
  }

  PyObject* carry_out(const Known& known, PyObject* tensor, const TensorView& source,
                      Stamping& stamping) {
    if (!count_as_begun()) return nullptr;
    Result result{{nullptr, known.is_small ? Result::fill_in : nullptr}, known.allocate.get(),
                  exchange};
    const bool is_ready = known.is_small || Result::fill_in(result);
    const Owned agreed(is_ready ? run_plan(channel.get(), known.plan.get(), source.address(), result,
                                           watch.get(), known.call.get(), stamping.stamp())
                                : nullptr);
    if (agreed.get() == Py_True && stamping.mark()) return result.tensor;
    Py_XDECREF(result.tensor);
    if (!is_ready) return nullptr;
    if (agreed.get() != Py_None) return report_failure(known.call.get());
    return PyObject_CallFunctionObjArgs(settle.get(), known.call.get(), tensor, nullptr);
  }
};

Repeater* repeater_in(PyObject* capsule) {
  return static_cast<Repeater*>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject* repeat(PyObject* capsule, PyObject* const* args, Py_ssize_t count) try {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "A repeater takes a request and a tensor.");
  return repeater_in(capsule)->run(args[0], args[1]);
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyMethodDef repeat_definition = {"repeat", as_method(repeat), METH_FASTCALL,
                                 "repeat(request, tensor)\n\nThe collective's result, or None."};

std::vector<Owned> items_of(PyObject* tuple) {
  std::vector<Owned> items(PyTuple_Size(tuple));
  for (std::size_t at = 0; at < items.size(); ++at) items[at] = keep(PyTuple_GetItem(tuple, at));
  return items;
}

}  // namespace

PyObject* make_repeater(PyObject* channel, PyObject* args) try {
  PyObject *group, *calls, *watch, *fail, *audit, *settle, *exchange, *layout, *grad_enabled;
  PyObject *types, *settings, *listeners, *marks;
  PyTypeObject *const dict = &PyDict_Type, *const tuple = &PyTuple_Type;
  if (!PyArg_ParseTuple(args, "O!O!OOOOOOOO!O!O!O!", dict, &group, dict, &calls, &watch, &fail,
                        &audit, &settle, &exchange, &layout, &grad_enabled, tuple, &types, tuple,
                        &settings, tuple, &listeners, tuple, &marks)) {
    return nullptr;
  }
  std::unique_ptr<Repeater> repeater(new Repeater{
      keep(channel), keep(group), keep(calls), keep(watch), keep(fail), keep(audit), keep(settle),
      keep(layout), keep(grad_enabled), TensorExchange::in(exchange), items_of(types),
      items_of(listeners), items_of(marks), {}, nullptr});
  if (repeater->exchange == nullptr || !repeater->exchange->is_usable()) return decline();
  for (const Owned& setting : items_of(settings)) {
    PyObject *variables, *key, *value;
    if (!PyArg_ParseTuple(setting.get(), "O!OO", dict, &variables, &key, &value)) return nullptr;
    repeater->settings.push_back({keep(variables), keep(key), keep(value)});
  }
  const Owned capsule(
      PyCapsule_New(repeater.get(), nullptr, [](PyObject* self) { delete repeater_in(self); }));
  if (!capsule) return nullptr;
  repeater.release();
  return PyCFunction_New(&repeat_definition, capsule.get());
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

}  // namespace funcol
