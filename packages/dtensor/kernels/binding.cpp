// The module `_kernels`. Its functions take bare addresses, so Python checks the operands: see
// _capture/encoding.py and _rules/products.py.

#include <Python.h>
#include <dlfcn.h>

#include <string_view>
#include <vector>

#include "kernels.h"
#ifdef KERNELS_X86
#include "matmul.h"
#endif

namespace {

using kernels::Word;

kernels::Run* chosen = kernels::portable;
kernels::Machine machine;

kernels::Run* named(std::string_view name) {
#ifdef KERNELS_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (name == "avx2" && has_avx2) return kernels::avx2;
  if (name == "avx512" && has_avx2 && has_avx512) return kernels::avx512;
#endif
  return name == "portable" ? kernels::portable : nullptr;
}

PyObject* choose(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8(name);
  if (!text) return nullptr;
  if (named(text)) chosen = named(text);
  return PyBool_FromLong(named(text) != nullptr);
}

PyObject* finish(const Word* words, const Word* end, char* const* slots) {
  PyThreadState* state = PyEval_SaveThread();
  const bool is_done = chosen(words, end, slots, machine);
  PyEval_RestoreThread(state);
  if (is_done) return Py_NewRef(Py_None);
  return PyErr_Format(PyExc_IndexError, "index_copy_(): an index is out of bounds");
}

// Slot 0 is the address 0, for memory that stays where it is. The tensors are the other slots.
PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t count) try {
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  if (count < 1 || !PyBytes_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected bytes");
  std::vector<char*> slots(count);
  for (Py_ssize_t i = 1; i < count; ++i) {
    PyObject* address = PyObject_CallMethodNoArgs(args[i], data_ptr);
    slots[i] = address ? static_cast<char*>(PyLong_AsVoidPtr(address)) : nullptr;
    Py_XDECREF(address);
    if (PyErr_Occurred()) return nullptr;
    if (!slots[i]) return PyErr_Format(PyExc_RuntimeError, "A tensor has no memory.");
  }
  const auto* words = reinterpret_cast<const Word*>(PyBytes_AS_STRING(args[0]));
  return finish(words, words + PyBytes_GET_SIZE(args[0]) / sizeof(Word), slots.data());
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

// A row times a matrix, of which one stride is 1. The row and the bias, if any, are contiguous.
PyObject* times_vector(PyObject*, PyObject* args) {
  long long type, row, matrix, down, across, bias, result, depth, columns;
  if (!PyArg_ParseTuple(args, "LLL(LL)LLLL", &type, &row, &matrix, &down, &across, &bias, &result,
                        &depth, &columns)) {
    return nullptr;
  }
  const Word words[] = {
      kernels::kProduct, 3, 4, 3, 1, columns, depth,  //
      0, type, row, 0, 0, 1,                          //
      0, type, result, 0, 1, 0,                       //
      0, type, matrix, 0, across, down,               //
      0, type, bias, 0, 1, 0,                         //
      1, columns, bias != 0,
  };
  char* const slots[] = {nullptr};
  return finish(words, words + sizeof words / sizeof(Word), slots);
}

#ifdef KERNELS_X86
float* floats(unsigned long long address) { return reinterpret_cast<float*>(address); }

PyObject* times_matrix(PyObject*, PyObject* args) {
  unsigned long long first, second, result;
  matmul::Matrix left, right;
  Py_ssize_t rows, depth, columns;
  if (!PyArg_ParseTuple(args, "K(nn)K(nn)Knnn", &first, &left.down, &left.across, &second,
                        &right.down, &right.across, &result, &rows, &depth, &columns)) {
    return nullptr;
  }
  left.data = floats(first);
  right.data = floats(second);
  PyThreadState* state = PyEval_SaveThread();
  matmul::product(left, right, floats(result), rows, depth, columns);
  PyEval_RestoreThread(state);
  return Py_NewRef(Py_None);
}
#endif

PyMethodDef methods[] = {
    {"choose", choose, METH_O, nullptr},
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)), METH_FASTCALL,
     nullptr},
    {"times_vector", times_vector, METH_VARARGS, nullptr},
#ifdef KERNELS_X86
    {"times_matrix", times_matrix, METH_VARARGS, nullptr},
#endif
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__kernels() {
#ifdef KERNELS_X86
  machine.is_amd = __builtin_cpu_is("amd");
#endif
  // Only if PyTorch has loaded it. A second pool's threads would compete with the first's.
  if (void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    void* const function = dlsym(library, "GOMP_parallel");
    machine.in_parallel = reinterpret_cast<decltype(machine.in_parallel)>(function);
  }
  for (const char* name : {"avx2", "avx512"}) chosen = named(name) ? named(name) : chosen;
  PyObject* module = PyModule_Create(&definition);
  const auto add = [&](const char* name, bool value) {
    if (module && PyModule_AddIntConstant(module, name, value) < 0) Py_CLEAR(module);
  };
  add("is_amd", machine.is_amd);
  add("has_avx2", named("avx2") != nullptr);
  add("has_threads", machine.in_parallel != nullptr);
  return module;
}
