// The module `funcol._engine`. It uses only CPython's stable ABI, and takes tensors as addresses.

#include "binding.h"

#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

#include "collectives.h"

namespace funcol {
namespace {

struct State {
  State(void* segment, int rank, int size, Cores cores, KernelFinder find_kernel)
      : collectives(segment, rank, size, cores, find_kernel) {}

  Collectives collectives;
  std::mutex turn;  // Awaited without the GIL, because its holder may need the GIL to watch.
  std::atomic<std::thread::id> holder{};
  std::atomic<unsigned long long> count{0};
  std::atomic<bool> broken{false};
};

struct ChannelObject {
  PyObject ob_base;
  Py_buffer memory;  // Keeps the segment mapped.
  State* state;
};

State& state_of(PyObject* self) { return *reinterpret_cast<ChannelObject*>(self)->state; }

// Once it has released the GIL, it takes it only for Python to decide whether a wait goes on.
class PythonWatcher final : public Watcher {
 public:
  PythonWatcher(PyObject* watch, PyObject* context, Target& target)
      : watch_(watch), context_(context), target_(target) {}

  void release_gil() {
    if (thread_ == nullptr) thread_ = PyEval_SaveThread();
  }
  // Not a destructor: at interpreter exit, taking the GIL ends a daemon thread by unwinding it.
  void take_gil() {
    if (thread_ != nullptr) PyEval_RestoreThread(std::exchange(thread_, nullptr));
  }

  bool meanwhile() override {
    if (target_.make == nullptr) {
      release_gil();
      return true;
    }
    take_gil();
    return std::exchange(target_.make, nullptr)(target_);
  }

  void before_long_wait() override { release_gil(); }

  bool keep_waiting(double waited_seconds) override {
    take_gil();
    PyObject* result = nullptr;
    if (PyErr_CheckSignals() == 0) {
      result = PyObject_CallFunction(watch_, "Od", context_, waited_seconds);
    }
    const bool raised = result == nullptr;
    Py_XDECREF(result);
    release_gil();
    return !raised;
  }

 private:
  PyObject* const watch_;
  PyObject* const context_;
  Target& target_;
  PyThreadState* thread_ = nullptr;
};

PyObject* fail(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  return nullptr;
}

PyObject* append(PyObject* list, PyObject* item) {
  const bool appended = list != nullptr && item != nullptr && PyList_Append(list, item) == 0;
  Py_XDECREF(item);
  if (appended) return list;
  Py_XDECREF(list);
  return nullptr;
}

KernelFinder kernels_named(const char* name) {
  for (int index = 0; const InstructionSet* set = supported_instruction_set(index); ++index) {
    if (std::strcmp(set->name, name) == 0) return set->find_kernel;
  }
  return nullptr;
}

PyObject* channel_new(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject* memory;
  int rank, size, cores;
  const char* instruction_set;
  if (!PyArg_ParseTuple(args, "Oiisi", &memory, &rank, &size, &instruction_set, &cores)) {
    return nullptr;
  }
  if (size < 2 || rank < 0 || rank >= size) {
    return fail(PyExc_ValueError, "A channel needs two or more ranks, and a rank among them.");
  }
  const KernelFinder find_kernel = kernels_named(instruction_set);
  if (find_kernel == nullptr) return fail(PyExc_ValueError, "This CPU lacks that instruction set.");

  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self == nullptr) return nullptr;
  auto* channel = reinterpret_cast<ChannelObject*>(self);
  if (PyObject_GetBuffer(memory, &channel->memory, PyBUF_WRITABLE) == 0) {
    if (static_cast<std::size_t>(channel->memory.len) < Channel::segment_bytes(size)) {
      fail(PyExc_ValueError, "The memory is smaller than segment_bytes(group_size).");
    } else {
      try {
        channel->state = new State(channel->memory.buf, rank, size, Cores{cores}, find_kernel);
        return self;
      } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
      }
    }
  }
  Py_DECREF(self);
  return nullptr;
}

void channel_dealloc(PyObject* self) {
  auto* channel = reinterpret_cast<ChannelObject*>(self);
  PyTypeObject* type = Py_TYPE(self);
  delete channel->state;
  PyBuffer_Release(&channel->memory);
  PyObject_Free(self);
  Py_DECREF(reinterpret_cast<PyObject*>(type));
}

PyObject* channel_run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 6) {
    return fail(PyExc_TypeError, "run takes plan, source, target, watch, context, stamp.");
  }
  const void* source = PyLong_AsVoidPtr(args[1]);
  Target target{PyLong_AsVoidPtr(args[2])};
  const std::uint64_t stamp = PyLong_AsUnsignedLongLongMask(args[5]);
  if (PyErr_Occurred()) return nullptr;
  return run_plan(self, args[0], source, target, args[3], args[4], stamp);
}

PyObject* channel_late(PyObject* self, PyObject*) {
  PyObject* ranks = PyList_New(0);
  for (const int rank : state_of(self).collectives.channel().late()) {
    ranks = append(ranks, PyLong_FromLong(rank));
  }
  return ranks;
}

PyObject* channel_count(PyObject* self, PyObject*) {
  return PyLong_FromUnsignedLongLong(state_of(self).count);
}

PyObject* channel_broken(PyObject* self, PyObject*) {
  return PyBool_FromLong(state_of(self).broken);
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (int index = 0; const InstructionSet* set = supported_instruction_set(index); ++index) {
    names = append(names, PyUnicode_FromString(set->name));
  }
  return names;
}

PyObject* segment_bytes(PyObject*, PyObject* args) {
  int size;
  if (!PyArg_ParseTuple(args, "i", &size)) return nullptr;
  if (size < 2) return fail(PyExc_ValueError, "A channel needs two or more ranks.");
  return PyLong_FromSize_t(Channel::segment_bytes(size));
}

PyObject* advise_huge_pages(PyObject*, PyObject* args) {
  constexpr unsigned long long kHugePage = 2 << 20;
  unsigned long long address, length;
  if (!PyArg_ParseTuple(args, "KK", &address, &length)) return nullptr;
  const auto start = (address + kHugePage - 1) / kHugePage * kHugePage;
  const auto end = (address + length) / kHugePage * kHugePage;
  // A system without huge pages refuses, which costs only speed.
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
  return Py_NewRef(Py_None);
}

PyObject* set_background(PyObject*, PyObject*) {
  wait_in_background();
  return Py_NewRef(Py_None);
}

PyMethodDef channel_methods[] = {
    {"run", as_method(channel_run), METH_FASTCALL,
     "run(plan, source, target, watch, context, stamp)\n\n"
     "Run a collective between two addresses, and return whether the ranks' calls agreed; None\n"
     "if only their stamps did not.\n"
     "While it sleeps it calls watch(context, seconds). An exception from that or from a signal\n"
     "handler ends the wait and breaks the channel: later calls raise ConnectionAbortedError."},
    {"repeater", make_repeater, METH_VARARGS,
     "repeater(vars(group), calls, watch, fail, audit, settle, exchange, layout, grad_enabled,\n"
     "         types, settings, listeners, marks)\n\n"
     "Return a function of a request and a tensor that runs a call found in `calls`, or gives\n"
     "None. Return None if `exchange`, the tensors' DLPack capsule, is of no use.\n"
     "`funcol._world.repeating` describes the other arguments."},
    {"late", channel_late, METH_NOARGS, "The ranks that this one waits for. Call it from watch."},
    {"count", channel_count, METH_NOARGS, "How many collectives have begun."},
    {"broken", channel_broken, METH_NOARGS, "Whether a collective has been abandoned."},
    {nullptr, nullptr, 0, nullptr},
};

PyType_Slot channel_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(channel_new)},
    {Py_tp_dealloc, reinterpret_cast<void*>(channel_dealloc)},
    {Py_tp_methods, channel_methods},
    {Py_tp_doc, const_cast<char*>("Channel(memory, rank, group_size, instruction_set, cores)\n\n"
                                  "One rank's end of a group's zeroed shared memory.")},
    {0, nullptr},
};

PyType_Spec channel_spec = {"funcol._engine.Channel", sizeof(ChannelObject), 0, Py_TPFLAGS_DEFAULT,
                            channel_slots};

int add_types(PyObject* module) {
  PyObject* type = PyType_FromSpec(&channel_spec);
  const int result = PyModule_AddObjectRef(module, "Channel", type);
  Py_XDECREF(type);
  return result;
}

PyMethodDef module_methods[] = {
    {"advise_huge_pages", advise_huge_pages, METH_VARARGS,
     "advise_huge_pages(address, length)\n\nAsk for huge pages in a range about to be filled."},
    {"claimer", make_claimer, METH_VARARGS,
     "claimer(ledger, accounts, in_python, exchange, tensor_type, placed, kept)\n\n"
     "A function that makes the usual claims after the first `placed`, and passes the others to\n"
     "`in_python`; or None as for repeater."},
    {"derive", as_method(derive_label), METH_FASTCALL, "derive(salt, *labels)\n\nA new label."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "What this CPU runs, best first."},
    {"segment_bytes", segment_bytes, METH_VARARGS, "The shared memory for a group of this size."},
    {"summarizer", make_summarizer, METH_O,
     "summarizer(exchange)\n\nA function from a tensor to its summary, or None as for repeater."},
    {"wait_in_background", set_background, METH_NOARGS,
     "Make this thread's waits leave the core to others."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef_Slot module_slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_types)}, {0, nullptr}};

PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, "funcol._engine", "The shared-memory engine.", 0, module_methods,
    module_slots,          nullptr,          nullptr,                     nullptr,
};

}  // namespace

PyObject* run_plan(PyObject* channel, PyObject* encoded, const void* source, Target& target,
                   PyObject* watch, PyObject* context, std::uint64_t stamp) {
  State& state = state_of(channel);
  char* words;
  Py_ssize_t length;
  if (PyBytes_AsStringAndSize(encoded, &words, &length) != 0) return nullptr;
  const auto* plan = reinterpret_cast<const Plan*>(words);
  if (static_cast<std::size_t>(length) != Plan::bytes(state.collectives.channel().size()) ||
      !state.collectives.supports(*plan)) {
    return fail(PyExc_ValueError, "The engine cannot read this plan. Build funcol again.");
  }
  if (state.holder.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
    return fail(PyExc_RuntimeError,
                "A signal handler called a collective of a group in which its thread was waiting. "
                "Set a flag in the handler, and make the call afterwards.");
  }

  Status status = Status::kAbandoned;
  PythonWatcher watcher(watch, context, target);
  if (target.make == nullptr || !state.turn.try_lock()) {
    watcher.release_gil();
    state.turn.lock();
  }
  {
    const std::lock_guard<std::mutex> lock(state.turn, std::adopt_lock);
    if (!state.broken.load(std::memory_order_relaxed)) {
      state.holder.store(std::this_thread::get_id(), std::memory_order_relaxed);
      state.count.fetch_add(1, std::memory_order_relaxed);
      status = state.collectives.run(*plan, source, target.address, watcher, stamp);
      state.broken.store(status == Status::kAbandoned, std::memory_order_relaxed);
      state.holder.store({}, std::memory_order_relaxed);
    }
  }
  watcher.take_gil();
  if (status == Status::kStampsDiffer) return Py_NewRef(Py_None);
  if (status != Status::kAbandoned) return PyBool_FromLong(status == Status::kOk);
  if (PyErr_Occurred()) return nullptr;
  return fail(PyExc_ConnectionAbortedError, "An earlier collective was abandoned.");
}

}  // namespace funcol

PyMODINIT_FUNC PyInit__engine() { return PyModuleDef_Init(&funcol::module_definition); }
