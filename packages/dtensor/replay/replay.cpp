// Repeats a call that Python has already planned: unwrap, run one local function, wrap.
//
// It decides nothing, and dtensor gives the same results without it. It uses only Python's C API,
// so one build serves every version of PyTorch. See _runtime/replay.py.

#include <Python.h>

#include <array>
#include <initializer_list>
#include <string_view>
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
PyObject *is_ordinary, *default_dtype, *grad_enabled, *inference_enabled, *listeners, *forward_ad;
namespace name {
PyObject *local, *layout, *mirror, *memory, *owner, *loose, *shared_memory, *shape, *stride;
PyObject *offset, *dtype, *device, *requires_grad, *is_inference, *level, *note_write;
}  // namespace name

Ref call(PyObject* function, std::initializer_list<PyObject*> args) {
  for (PyObject* arg : args) {
    if (arg == nullptr) return {};
  }
  return PyObject_Vectorcall(function, args.begin(), args.size(), nullptr);
}

PyTypeObject* as_type(PyObject* type) { return reinterpret_cast<PyTypeObject*>(type); }

Ref attribute(PyObject* object, PyObject* key) { return PyObject_GetAttr(object, key); }

// A field of a DTensor, borrowed. Null if it has its class's default, which is None.
PyObject* field(PyObject* fields, PyObject* key) {
  PyObject* value = PyDict_GetItem(fields, key);
  return value == Py_None ? nullptr : value;
}

// How a call has arrived.
enum class Way {
  kDispatcher,       // Autograd has seen it, and will link a view to its base.
  kShortcut,         // Gradients are off.
  kShortcutWithGrad  // They are on, so autograd must have nothing to record.
};

// All that a recipe may depend on, gathered while the arguments are unwrapped.
class Key {
 public:
  Key(PyObject* tag, bool any_float, Way way) : any_float_(any_float), way_(way) {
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
      if (way_ == Way::kShortcutWithGrad && attribute(arg, name::requires_grad) != Py_False) {
        return spoil();
      }
      Ref fields = PyObject_GenericGetDict(arg, nullptr);
      if (!fields || field(fields, name::mirror)) return spoil();
      add(Py_XNewRef(field(fields, name::layout)));
      return Py_XNewRef(field(fields, name::local));
    }
    add(Py_NewRef(type));
    if (PyTuple_CheckExact(arg) || PyList_CheckExact(arg)) return unwrap_items(arg);
    if (PyDict_CheckExact(arg)) return unwrap_values(arg);
    if (PySlice_Check(arg)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(arg);
      for (PyObject* bound : {slice->start, slice->stop, slice->step}) {
        add(bound == Py_None || PyLong_CheckExact(bound) ? Py_NewRef(bound) : nullptr);
      }
    } else if (PyObject_TypeCheck(arg, as_type(tensor_class))) {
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
  Way way_;
  bool spoilt_ = false;
};

// Makes `view` an alias of `base`, as Sharded._view does. A shortcut's view is loose: autograd does
// not know of it; see Sharded._note_write.
bool link_view(PyObject* view, PyObject* view_fields, PyObject* base, Way way) {
  Ref base_fields = PyObject_GenericGetDict(base, nullptr);
  if (!base_fields || !call(share_storage, {view, base})) return false;
  Ref memory = Py_XNewRef(field(base_fields, name::memory));
  if (!memory) memory = PyObject_CallMethodNoArgs(base, name::shared_memory);
  if (!memory || PyDict_SetItem(view_fields, name::memory, memory) < 0) return false;
  PyObject* owner = field(base_fields, name::owner);
  if (way == Way::kDispatcher) return !owner || PyDict_SetItem(view_fields, name::owner, base) == 0;
  Ref loose = attribute(memory, name::loose);
  if (!loose || !PyList_CheckExact(loose.get())) return false;
  if (Py_ssize_t count = PyList_GET_SIZE(loose.get()); count % 64 == 63) {
    while (count-- > 0) {
      const bool dead = call(PyList_GET_ITEM(loose.get(), count), {}) == Py_None;
      if (dead && PySequence_DelItem(loose, count) < 0) return false;
    }
  }
  Ref weak = PyWeakref_NewRef(view, nullptr);
  return weak && PyList_Append(loose, weak) == 0 &&
         PyDict_SetItem(view_fields, name::owner, owner ? owner : base) == 0;
}

// Whether these are the strides that PyTorch gives a new tensor of this shape.
bool is_row_major(PyObject* shape, PyObject* stride) {
  if (!PyTuple_Check(shape) || !PyTuple_Check(stride) || Py_SIZE(shape) != Py_SIZE(stride)) {
    return false;
  }
  long long expected = 1;
  for (Py_ssize_t dim = Py_SIZE(shape); dim-- > 0;) {
    PyObject *size = PyTuple_GET_ITEM(shape, dim), *step = PyTuple_GET_ITEM(stride, dim);
    if (!PyLong_CheckExact(size) || !PyLong_CheckExact(step)) return false;
    if (PyLong_AsLongLong(step) != expected) return false;
    if ((expected *= PyLong_AsLongLong(size)) <= 0) return false;
  }
  return true;
}

Ref shell(PyObject* layout, PyObject* local) {
  Ref shape = attribute(layout, name::shape);
  Ref stride = shape ? attribute(layout, name::stride) : Ref();
  Ref offset = stride ? attribute(layout, name::offset) : Ref();
  Ref dtype = offset ? attribute(layout, name::dtype) : Ref();
  if (!dtype) return {};
  // PyTorch takes a third of its time to read strides and an offset.
  const bool is_default = PyObject_Not(offset) == 1 && is_row_major(shape, stride);
  return call(make_shell, {sharded_class, shape, is_default ? Py_None : stride.get(),
                           is_default ? Py_None : offset.get(), Py_None, dtype, strided,
                           attribute(local, name::device)});
}

// `layouts` is a layout, a tuple of them, or None for a result that stays plain.
Ref wrap(PyObject* local, PyObject* layouts, PyObject* base, Way way) {
  if (layouts == Py_None || local == Py_None) return Py_NewRef(local);
  if (PyTuple_Check(layouts)) {
    const Py_ssize_t count = PyTuple_GET_SIZE(layouts);
    Ref results = PyTuple_New(count);
    for (Py_ssize_t i = 0; results && i < count; ++i) {
      Ref item = PySequence_GetItem(local, i);
      Ref result = item ? wrap(item, PyTuple_GET_ITEM(layouts, i), base, way) : Ref();
      if (!result) return {};
      PyTuple_SET_ITEM(results.get(), i, result.release());
    }
    return results;
  }
  Ref result = shell(layouts, local);
  Ref fields = result ? PyObject_GenericGetDict(result, nullptr) : nullptr;
  const bool done = fields && PyDict_SetItem(fields, name::local, local) == 0 &&
                    PyDict_SetItem(fields, name::layout, layouts) == 0 &&
                    (base == nullptr || link_view(result, fields, base, way));
  return done ? std::move(result) : Ref();
}

// A failure to look a call up is no fault of the call's, which then goes the ordinary way.
PyObject* miss() {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  Py_RETURN_NONE;
}

PyObject* declined() { return PyErr_Occurred() ? nullptr : Py_NewRef(Py_False); }

bool takes(Py_ssize_t count, PyObject* const* args) {
  if (count == 4 && recipes && PyTuple_CheckExact(args[2])) return true;
  PyErr_SetString(PyExc_TypeError, "expected (tag, any_float, args, kwargs), after configure()");
  return false;
}

struct Unwrapped {
  Ref args, kwargs, key;
};

Unwrapped unwrap_call(PyObject* const* given, Way way) {
  Key key(given[0], given[1] == Py_True, way);
  Unwrapped local;
  local.args = key.unwrap(given[2]);
  if (PyDict_CheckExact(given[3]) && PyDict_GET_SIZE(given[3])) local.kwargs = key.unwrap(given[3]);
  local.key = key.tuple();
  return local;
}

PyObject* key_of(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (!takes(count, given)) return nullptr;
  Ref key = unwrap_call(given, Way::kDispatcher).key;
  return key && PyObject_Hash(key) != -1 ? key.release() : miss();
}

// Whether a view of `base` needs none of the care that the ordinary way takes.
bool is_simple_view(PyObject* base, PyObject* local) {
  return Py_IS_TYPE(local, as_type(tensor_class)) &&
         (call(inference_enabled, {}) == Py_False ||
          Ref(PyObject_CallMethodNoArgs(base, name::is_inference)) == Py_True);
}

Ref prepended(PyObject* first, PyObject* rest) {
  const Py_ssize_t count = PyTuple_Size(rest);
  Ref all = count < 0 ? nullptr : PyTuple_New(count + 1);
  for (Py_ssize_t i = 0; all && i <= count; ++i) {
    PyTuple_SET_ITEM(all.get(), i, Py_NewRef(i == 0 ? first : PyTuple_GET_ITEM(rest, i - 1)));
  }
  return all;
}

PyObject* repeat(PyObject* const* given, Way way) {
  const Unwrapped local = unwrap_call(given, way);
  // With no key there is no recipe to learn either.
  if (!local.key && !PyErr_Occurred()) Py_RETURN_FALSE;
  // Owned, because the local function may empty the table.
  Ref recipe = local.key ? Py_XNewRef(PyDict_GetItemWithError(recipes, local.key)) : nullptr;
  if (!recipe) return miss();
  if (!PyTuple_Check(recipe.get()) || PyTuple_GET_SIZE(recipe.get()) != 4) Py_RETURN_FALSE;
  PyObject* const* parts = &PyTuple_GET_ITEM(recipe.get(), 0);
  PyObject *function = parts[0], *layouts = parts[1], *rest = parts[3];
  PyObject* first = PyTuple_GetItem(local.args, 0);
  if (!first) return miss();
  PyObject* base = parts[2] == Py_True ? PyTuple_GET_ITEM(given[2], 0) : nullptr;
  if (base && !is_simple_view(base, first)) return declined();

  Ref args = rest == Py_None ? Ref(Py_NewRef(local.args.get())) : prepended(first, rest);
  Ref result = args ? PyObject_Call(function, args, local.kwargs) : nullptr;
  // A local tensor that lies differently in memory may not have this view.
  if (!result) return base ? miss() : nullptr;
  return wrap(result, layouts, base, way).release();
}

PyObject* run(PyObject*, PyObject* const* given, Py_ssize_t count) {
  return takes(count, given) ? repeat(given, Way::kDispatcher) : nullptr;
}

// How a call may skip the dispatcher; kDispatcher if it may not.
Way open_way() {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(listeners); ++i) {
    Ref answer = call(PyTuple_GET_ITEM(listeners, i), {});
    if (!answer || PyObject_IsTrue(answer)) return Way::kDispatcher;
  }
  Ref level = attribute(forward_ad, name::level);
  if (!level || PyLong_AsLong(level) >= 0) return Way::kDispatcher;
  return call(grad_enabled, {}) == Py_False ? Way::kShortcut : Way::kShortcutWithGrad;
}

PyObject* run_if_unobserved(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (!takes(count, given)) return nullptr;
  const Way way = open_way();
  return way == Way::kDispatcher ? declined() : repeat(given, way);
}

// A method of the class that tries a recipe first. See `add_shortcut` in _runtime/replay.py.
struct Shortcut {
  PyObject *name, *method, *teach, *any_float, *veto;
  PyObject* increment_versions;  // None unless the method writes to its tensor.
  int is_view;
  PyMethodDef definition;

  bool writes() const { return increment_versions != Py_None; }

  // Returns `self`, once autograd and its aliases know of the write.
  PyObject* written(PyObject* self) const {
    if (!call(increment_versions, {Ref(PyTuple_Pack(1, self))})) return nullptr;
    Ref memory = attribute(self, name::memory);
    if (memory && memory != Py_None) memory = PyObject_CallMethodNoArgs(self, name::note_write);
    return memory ? Py_NewRef(self) : nullptr;
  }

  bool is_barred(Way way, PyObject* self) const {
    if (way == Way::kDispatcher || (veto != Py_None && call(veto, {}) != Py_False)) return true;
    if (writes()) return Ref(PyObject_CallMethodNoArgs(self, name::is_inference)) != Py_False;
    return is_view && (way != Way::kShortcut || attribute(self, name::requires_grad) != Py_False);
  }

  PyObject* operator()(PyObject* self, PyObject* rest, PyObject* kwargs) const {
    Ref args = prepended(self, rest);
    if (!args) return nullptr;
    const Way way = kwargs && PyDict_GET_SIZE(kwargs) && !writes() ? Way::kDispatcher : open_way();
    PyObject* const given[] = {name, any_float, args, kwargs ? kwargs : Py_None};
    Ref found = is_barred(way, self) ? declined() : repeat(given, way);
    if (found != Py_None && found != Py_False) {
      return found && writes() ? written(self) : found.release();
    }
    Ref result = PyObject_Call(method, args, kwargs);
    const bool failed = result && found == Py_None && !call(teach, {args, given[3], result});
    return failed ? nullptr : result.release();
  }
};

constexpr std::size_t kMostShortcuts = 32;
std::array<Shortcut, kMostShortcuts> shortcuts;
std::size_t shortcut_count, subscript;

// A method that is written in C gets no closure, so each shortcut has a function of its own.
template <std::size_t... kIndex>
PyCFunctionWithKeywords entry(std::size_t index, std::index_sequence<kIndex...>) {
  const PyCFunctionWithKeywords entries[] = {[](PyObject* self, PyObject* rest, PyObject* kwargs) {
    return shortcuts[kIndex](self, rest, kwargs);
  }...};
  return entries[index];
}

PyObject* indexed(PyObject* self, PyObject* index) {
  Ref rest = PyTuple_Pack(1, index);
  return rest ? shortcuts[subscript](self, rest, nullptr) : nullptr;
}

template <typename Function>
PyCFunction erased(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyObject* add_shortcut(PyObject*, PyObject* args) {
  if (!recipes || shortcut_count == kMostShortcuts) {
    return PyErr_Format(PyExc_ValueError, "takes %zu shortcuts, after configure()", kMostShortcuts);
  }
  const std::size_t index = shortcut_count++;
  Shortcut& own = shortcuts[index];
  const char *text, *doc;
  if (!PyArg_ParseTuple(args, "UzOOOOOp", &own.name, &doc, &own.method, &own.teach, &own.any_float,
                        &own.veto, &own.increment_versions, &own.is_view) ||
      !(text = PyUnicode_AsUTF8(own.name))) {
    return nullptr;
  }
  Py_INCREF(args);  // It owns what was borrowed from it.
  if (std::string_view(text) == "__getitem__") {
    // As a method it would also make the class a sequence, and `torch.tensor([scalar])` empty.
    subscript = index;
    as_type(sharded_class)->tp_as_mapping->mp_subscript = indexed;
    Py_RETURN_NONE;
  }
  const PyCFunction function = erased(entry(index, std::make_index_sequence<kMostShortcuts>()));
  own.definition = {text, function, METH_VARARGS | METH_KEYWORDS, doc};
  Ref method = PyDescr_NewMethod(as_type(sharded_class), &own.definition);
  if (!method || PyObject_SetAttr(sharded_class, own.name, method) < 0) return nullptr;
  Py_RETURN_NONE;
}

PyObject* configure(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "O!O!O!OOOOOOOO!O", &PyDict_Type, &recipes, &PyType_Type,
                        &sharded_class, &PyType_Type, &tensor_class, &make_shell, &share_storage,
                        &strided, &is_ordinary, &default_dtype, &grad_enabled, &inference_enabled,
                        &PyTuple_Type, &listeners, &forward_ad)) {
    recipes = nullptr;
    return nullptr;
  }
  Py_INCREF(args);  // It owns what was borrowed from it.
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, nullptr},
    {"key_of", erased(key_of), METH_FASTCALL, nullptr},
    {"run", erased(run), METH_FASTCALL, nullptr},
    {"run_if_unobserved", erased(run_if_unobserved), METH_FASTCALL, nullptr},
    {"add_shortcut", add_shortcut, METH_VARARGS, nullptr},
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
      {&name::device, "device"},       {&name::level, "_current_level"},
      {&name::is_inference, "is_inference"}, {&name::note_write, "_note_write"}};
  for (const auto& [slot, text] : names) {
    if ((*slot = PyUnicode_InternFromString(text)) == nullptr) return nullptr;
  }
  return PyModule_Create(&definition);
}
