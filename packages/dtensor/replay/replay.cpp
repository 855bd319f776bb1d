// Repeats a call that Python has already planned: unwrap, run one local function, wrap.
//
// It decides nothing, and dtensor gives the same results without it. It uses only Python's C API,
// so one build serves every version of PyTorch. See _runtime/replay.py.

#include <Python.h>

#include <array>
#include <initializer_list>
#include <utility>

namespace {

// An owned reference. Null stands for a miss, or for an error if Python has one set.
class Ref {
 public:
  Ref(PyObject* owned = nullptr) : object_(owned) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

// What `configure` was given, and the attribute names. They live as long as the process.
PyObject *recipes, *sharded_class, *tensor_class, *make_shell, *share_storage, *strided;
PyObject *is_ordinary, *default_dtype, *listeners, *forward_ad;
namespace name {
PyObject *local, *layout, *mirror, *memory, *owner, *loose, *shared_memory, *shape, *stride;
PyObject *offset, *dtype, *device, *requires_grad, *level;
}  // namespace name

Ref call(PyObject* function, std::initializer_list<PyObject*> args) {
  for (PyObject* arg : args) {
    if (arg == nullptr) return {};
  }
  return PyObject_Vectorcall(function, args.begin(), args.size(), nullptr);
}

Ref attribute(PyObject* object, PyObject* key) { return PyObject_GetAttr(object, key); }

// A field of a DTensor, borrowed. Null if it has its class's default, which is None.
PyObject* field(PyObject* fields, PyObject* key) {
  PyObject* value = PyDict_GetItem(fields, key);
  return value == Py_None ? nullptr : value;
}

// All that a recipe may depend on, gathered while the arguments are unwrapped.
class Key {
 public:
  Key(PyObject* tag, bool any_float) : any_float_(any_float) {
    // The thread stands for the rank: each simulated rank has a new one.
    add(PyLong_FromUnsignedLongLong(PyThreadState_GetID(PyThreadState_Get())));
    add(Py_NewRef(tag));
    add(call(default_dtype, {}));
  }

  Ref tuple() {
    Ref key = spoilt_ ? nullptr : PyTuple_New(size_);
    for (Py_ssize_t i = 0; key && i < size_; ++i) {
      PyTuple_SET_ITEM(key.get(), i, parts_[i].release());
    }
    return key;
  }

  // What the local function gets for `arg`.
  Ref unwrap(PyObject* arg) {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(arg));
    if (spoilt_) return {};
    if (type == sharded_class) {
      Ref fields = PyObject_GenericGetDict(arg, nullptr);
      if (!fields || field(fields, name::mirror)) return spoil();
      add(Py_XNewRef(field(fields, name::layout)));
      return Py_XNewRef(field(fields, name::local));
    }
    add(Py_NewRef(type));
    if (PyTuple_CheckExact(arg) || PyList_CheckExact(arg)) return unwrap_items(arg);
    if (PyDict_CheckExact(arg)) return unwrap_values(arg);
    if (PyObject_TypeCheck(arg, reinterpret_cast<PyTypeObject*>(tensor_class))) {
      describe_plain(arg, type);
    } else if (!(any_float_ && PyFloat_CheckExact(arg))) {
      add(Py_NewRef(arg));
    }
    return Py_NewRef(arg);
  }

 private:
  Ref spoil() {
    spoilt_ = true;
    return {};
  }

  void add(Ref part) {
    if (!part || size_ == static_cast<Py_ssize_t>(parts_.size())) {
      spoil();
    } else {
      parts_[size_++] = std::move(part);
    }
  }

  void describe_plain(PyObject* tensor, PyObject* type) {
    // One that requires a gradient needs a hook, which the ordinary way gives it.
    if (type != tensor_class || attribute(tensor, name::requires_grad) != Py_False ||
        call(is_ordinary, {tensor}) != Py_True) {
      spoil();
      return;
    }
    add(attribute(tensor, name::shape));
    add(PyObject_CallMethodNoArgs(tensor, name::stride));
    add(attribute(tensor, name::dtype));
  }

  Ref unwrap_items(PyObject* items) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(items);
    add(PyLong_FromSsize_t(count));
    Ref local = PyTuple_New(count);
    for (Py_ssize_t i = 0; local && i < count; ++i) {
      Ref item = unwrap(PySequence_Fast_GET_ITEM(items, i));
      if (!item) return spoil();
      PyTuple_SET_ITEM(local.get(), i, item.release());
    }
    return local ? std::move(local) : spoil();
  }

  Ref unwrap_values(PyObject* named) {
    Ref local = PyDict_New();
    PyObject *keyword, *value;
    for (Py_ssize_t at = 0; local && PyDict_Next(named, &at, &keyword, &value);) {
      add(Py_NewRef(keyword));
      Ref item = unwrap(value);
      if (!item || PyDict_SetItem(local, keyword, item) < 0) return spoil();
    }
    return local ? std::move(local) : spoil();
  }

  std::array<Ref, 64> parts_;
  Py_ssize_t size_ = 0;
  bool any_float_;
  bool spoilt_ = false;
};

// Makes `view` an alias of `base` that autograd does not know of; see Sharded._note_write.
bool link_view(PyObject* view, PyObject* view_fields, PyObject* base) {
  Ref base_fields = PyObject_GenericGetDict(base, nullptr);
  if (!base_fields || !call(share_storage, {view, base})) return false;
  Ref memory = Py_XNewRef(field(base_fields, name::memory));
  if (!memory) memory = PyObject_CallMethodNoArgs(base, name::shared_memory);
  if (!memory) return false;
  Ref loose = attribute(memory, name::loose);
  if (!loose || !PyList_CheckExact(loose.get())) return false;
  if (Py_ssize_t count = PyList_GET_SIZE(loose.get()); count % 64 == 63) {
    while (count-- > 0) {
      const bool dead = call(PyList_GET_ITEM(loose.get(), count), {}) == Py_None;
      if (dead && PySequence_DelItem(loose, count) < 0) return false;
    }
  }
  PyObject* owner = field(base_fields, name::owner);
  Ref weak = PyWeakref_NewRef(view, nullptr);
  return weak && PyList_Append(loose, weak) == 0 &&
         PyDict_SetItem(view_fields, name::memory, memory) == 0 &&
         PyDict_SetItem(view_fields, name::owner, owner ? owner : base) == 0;
}

// `layouts` is a layout, a tuple of them, or None for a result that stays plain.
Ref wrap(PyObject* local, PyObject* layouts, PyObject* base) {
  if (layouts == Py_None || local == Py_None) return Py_NewRef(local);
  if (PyTuple_Check(layouts)) {
    const Py_ssize_t count = PyTuple_GET_SIZE(layouts);
    Ref results = PyTuple_New(count);
    for (Py_ssize_t i = 0; results && i < count; ++i) {
      Ref item = PySequence_GetItem(local, i);
      Ref result = item ? wrap(item, PyTuple_GET_ITEM(layouts, i), base) : Ref();
      if (!result) return {};
      PyTuple_SET_ITEM(results.get(), i, result.release());
    }
    return results;
  }
  Ref device = attribute(local, name::device);
  if (!device) return {};
  Ref result = call(make_shell, {sharded_class, attribute(layouts, name::shape),
                                 attribute(layouts, name::stride), attribute(layouts, name::offset),
                                 Py_None, attribute(layouts, name::dtype), strided, device});
  Ref fields = result ? PyObject_GenericGetDict(result, nullptr) : nullptr;
  const bool done = fields && PyDict_SetItem(fields, name::local, local) == 0 &&
                    PyDict_SetItem(fields, name::layout, layouts) == 0 &&
                    (base == nullptr || link_view(result, fields, base));
  return done ? std::move(result) : Ref();
}

// A failure to look a call up is no fault of the call's, which then goes the ordinary way.
PyObject* miss() {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  Py_RETURN_NONE;
}

bool takes(Py_ssize_t count, PyObject* const* args) {
  if (count == 4 && recipes && PyTuple_CheckExact(args[2])) return true;
  PyErr_SetString(PyExc_TypeError, "expected (tag, any_float, args, kwargs), after configure()");
  return false;
}

struct Unwrapped {
  Ref args, kwargs, key;
};

Unwrapped unwrap_call(PyObject* const* given) {
  Key key(given[0], given[1] == Py_True);
  Unwrapped local;
  local.args = key.unwrap(given[2]);
  if (PyDict_CheckExact(given[3]) && PyDict_GET_SIZE(given[3])) local.kwargs = key.unwrap(given[3]);
  local.key = key.tuple();
  return local;
}

PyObject* key_of(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (!takes(count, given)) return nullptr;
  Ref key = unwrap_call(given).key;
  return key && PyObject_Hash(key) != -1 ? key.release() : miss();
}

PyObject* run(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (!takes(count, given)) return nullptr;
  const Unwrapped local = unwrap_call(given);
  // Owned, because the local function may empty the table.
  Ref recipe = local.key ? Py_XNewRef(PyDict_GetItemWithError(recipes, local.key)) : nullptr;
  if (!recipe) return miss();
  if (!PyTuple_Check(recipe.get()) || PyTuple_GET_SIZE(recipe.get()) != 4) Py_RETURN_FALSE;
  PyObject* const* parts = &PyTuple_GET_ITEM(recipe.get(), 0);
  PyObject *function = parts[0], *layouts = parts[1], *shape = parts[3];
  const bool is_view = parts[2] == Py_True;

  Ref result = shape == Py_None ? Ref(PyObject_Call(function, local.args, local.kwargs))
                                : call(function, {PyTuple_GetItem(local.args, 0), shape});
  // A local tensor that lies differently in memory may not have this view.
  if (!result) return is_view ? miss() : nullptr;
  return wrap(result, layouts, is_view ? PyTuple_GetItem(given[2], 0) : nullptr).release();
}

PyObject* run_if_unobserved(PyObject* module, PyObject* const* given, Py_ssize_t count) {
  if (!takes(count, given)) return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(listeners); ++i) {
    Ref answer = call(PyTuple_GET_ITEM(listeners, i), {});
    if (!answer) return nullptr;
    if (PyObject_IsTrue(answer)) Py_RETURN_FALSE;
  }
  Ref level = attribute(forward_ad, name::level);
  if (!level) return nullptr;
  if (PyLong_AsLong(level) >= 0) Py_RETURN_FALSE;
  return run(module, given, count);
}

PyObject* configure(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "O!O!O!OOOOOO!O", &PyDict_Type, &recipes, &PyType_Type,
                        &sharded_class, &PyType_Type, &tensor_class, &make_shell, &share_storage,
                        &strided, &is_ordinary, &default_dtype, &PyTuple_Type, &listeners,
                        &forward_ad)) {
    recipes = nullptr;
    return nullptr;
  }
  Py_INCREF(args);  // It owns what was borrowed from it.
  Py_RETURN_NONE;
}

template <typename Function>
PyCFunction erased(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, nullptr},
    {"key_of", erased(key_of), METH_FASTCALL, nullptr},
    {"run", erased(run), METH_FASTCALL, nullptr},
    {"run_if_unobserved", erased(run_if_unobserved), METH_FASTCALL, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_replay", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__replay() {
  const std::pair<PyObject**, const char*> names[] = {
      {&name::local, "_local_tensor"}, {&name::layout, "_layout"},
      {&name::mirror, "_mirror"},      {&name::memory, "_memory"},
      {&name::owner, "_owner"},        {&name::shared_memory, "_shared_memory"},
      {&name::loose, "loose"},         {&name::shape, "shape"},
      {&name::stride, "stride"},       {&name::offset, "offset"},
      {&name::dtype, "dtype"},         {&name::requires_grad, "requires_grad"},
      {&name::device, "device"},       {&name::level, "_current_level"}};
  for (const auto& [slot, text] : names) {
    if ((*slot = PyUnicode_InternFromString(text)) == nullptr) return nullptr;
  }
  return PyModule_Create(&definition);
}
