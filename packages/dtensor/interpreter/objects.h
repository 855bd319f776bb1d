// References to Python's objects, and those that the module was configured with.

#pragma once

#include <Python.h>
#include <structmember.h>

#include <initializer_list>
#include <utility>
#include <vector>

namespace {

// An owned reference. Null stands for a call that is declined, or for an error if one is set.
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

// Owned references in a row. The first few take no allocation, which is slow beside a call.
class Refs {
 public:
  Refs() = default;
  Refs(const Refs&) = delete;
  ~Refs() {
    for (PyObject* item : *this) Py_XDECREF(item);
  }
  void add(Ref item) {
    if (size_ == kFew) many_.assign(few_, few_ + kFew);
    (size_++ < kFew ? few_[size_ - 1] : many_.emplace_back()) = item.release();
  }
  std::size_t size() const { return size_; }
  PyObject** begin() { return size_ <= kFew ? few_ : many_.data(); }
  PyObject** end() { return begin() + size_; }
  PyObject*& operator[](std::size_t index) { return begin()[index]; }

 private:
  static constexpr std::size_t kFew = 20;
  PyObject* few_[kFew];
  std::vector<PyObject*> many_;
  std::size_t size_ = 0;
};

// What `configure` is given, by these names. They live as long as the process.
#define CONFIGURED(X)                                                                           \
  X(programs) X(records) X(sharded_class) X(tensor_class) X(parameter_class) X(layout_class)    \
  X(record_class) X(generator_class) X(strided) X(make_shell) X(share_storage) X(as_subclass)   \
  X(subscript) X(increment_versions) X(is_ordinary) X(default_dtype) X(grad_enabled)            \
  X(inference_enabled) X(skips_versions) X(only_views) X(listeners) X(count_modes)              \
  X(forward_ad) X(learn) X(keep_gradient_plain) X(apparent_class) X(here) X(as_strided)         \
  X(function_mode)

#define ATTRIBUTES(X)                                                                           \
  X(_local_tensor) X(_layout) X(_mirror) X(_memory) X(_data_mesh) X(_shared_memory)             \
  X(_note_write) X(_current_level) X(exposed_mirrors) X(shape) X(stride) X(dtype) X(device)     \
  X(requires_grad) X(is_inference) X(is_cpu) X(_base) X(hex) X(__name__) X(__enter__)           \
  X(__exit__) X(_label) X(_path) X(_is_doubted) X(label) X(ledger) X(rank) X(is_on) X(subject)  \
  X(claim)

#define DECLARE(identifier) PyObject* identifier;
CONFIGURED(DECLARE)
namespace name {
ATTRIBUTES(DECLARE)
}

// A member of a class's `__slots__`, which is read with no search for its name.
class Slot {
 public:
  bool find(PyObject* type, const char* text) {
    const Ref member = PyObject_GetAttrString(type, text);
    if (member && !Py_IS_TYPE(member.get(), &PyMemberDescr_Type)) {
      PyErr_Format(PyExc_TypeError, "%s is no slot", text);
    }
    if (PyErr_Occurred()) return false;
    offset_ = reinterpret_cast<PyMemberDescrObject*>(member.get())->d_member->offset;
    return true;
  }

  // Borrowed. The object must be a complete instance of that class.
  PyObject* operator()(PyObject* object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset_);
  }

 private:
  Py_ssize_t offset_;
};

#define SLOTS(X)                                                                                \
  X(layout_class, shape) X(layout_class, stride) X(layout_class, offset) X(layout_class, dtype) \
  X(record_class, handler) X(record_class, is_pointwise)

#define DECLARE_SLOT(type, identifier) Slot identifier##_of;
SLOTS(DECLARE_SLOT)

// Each of these gives null if an argument is null, so that a failure passes through a chain.

Ref call(PyObject* function, std::initializer_list<PyObject*> args) {
  for (PyObject* arg : args) {
    if (arg == nullptr) return {};
  }
  if (PyErr_Occurred()) return {};
  return PyObject_Vectorcall(function, args.begin(), args.size(), nullptr);
}

Ref attribute(PyObject* object, PyObject* key) {
  return object && !PyErr_Occurred() ? PyObject_GetAttr(object, key) : nullptr;
}

Ref call_method(PyObject* object, PyObject* key) {
  return object && !PyErr_Occurred() ? PyObject_CallMethodNoArgs(object, key) : nullptr;
}

bool is_a(PyObject* object, PyObject* type) {
  return Py_IS_TYPE(object, reinterpret_cast<PyTypeObject*>(type));
}

bool is_layout(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(layout_class));
}

// A field of a DTensor. Null if it has its class's default, which is None.
Ref field(PyObject* fields, PyObject* key) {
  PyObject* value = fields ? PyDict_GetItemWithError(fields, key) : nullptr;
  return value == Py_None ? nullptr : Py_XNewRef(value);
}

// Keyword arguments may come as null or None.
Ref as_dict(PyObject* kwargs) {
  return kwargs && PyDict_Check(kwargs) ? Py_NewRef(kwargs) : PyDict_New();
}

Ref prepended(PyObject* first, PyObject* rest) {
  const Py_ssize_t count = PyTuple_Size(rest);
  Ref all = count < 0 ? nullptr : PyTuple_New(count + 1);
  for (Py_ssize_t i = 0; all && i <= count; ++i) {
    PyTuple_SET_ITEM(all.get(), i, Py_NewRef(i == 0 ? first : PyTuple_GET_ITEM(rest, i - 1)));
  }
  return all;
}

}  // namespace
