// A float32 matrix times a vector, for x86-64 with AVX2. See _runtime/matvec.py.

#include <Python.h>
#include <immintrin.h>

#include <cstdint>

namespace {

constexpr Py_ssize_t kLanes = 8, kSums = 4, kBlock = kLanes * kSums;
constexpr std::uintptr_t kLineBytes = 64, kAheadBytes = 4096;

__attribute__((target("avx2,fma"))) float dot(const float* row, const float* vector,
                                              Py_ssize_t length) {
  __m256 sums[kSums] = {};
  Py_ssize_t at = 0;
  for (; at + kBlock <= length; at += kBlock) {
    // A weight is read once a token, so it is kept from evicting the interpreter's data. A
    // prefetch past the matrix's end does not fault.
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(row + at) + kAheadBytes;
    _mm_prefetch(reinterpret_cast<const char*>(ahead), _MM_HINT_NTA);
    _mm_prefetch(reinterpret_cast<const char*>(ahead + kLineBytes), _MM_HINT_NTA);
#pragma GCC unroll 4
    for (Py_ssize_t i = 0; i < kSums; ++i) {
      const Py_ssize_t start = at + i * kLanes;
      sums[i] =
          _mm256_fmadd_ps(_mm256_loadu_ps(row + start), _mm256_loadu_ps(vector + start), sums[i]);
    }
  }
  const __m256 lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  const __m128 half = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
  float sum = (half[0] + half[1]) + (half[2] + half[3]);
  for (; at < length; ++at) sum += row[at] * vector[at];
  return sum;
}

bool pays() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

PyObject* multiply(PyObject*, PyObject* args) {
  unsigned long long matrix, vector, result;
  Py_ssize_t rows, columns;
  if (!PyArg_ParseTuple(args, "KKKnn", &matrix, &vector, &result, &rows, &columns)) return nullptr;
  PyThreadState* state = PyEval_SaveThread();
  for (Py_ssize_t row = 0; row < rows; ++row) {
    reinterpret_cast<float*>(result)[row] =
        dot(reinterpret_cast<const float*>(matrix) + row * columns,
            reinterpret_cast<const float*>(vector), columns);
  }
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"multiply", multiply, METH_VARARGS, nullptr}, {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_matvec", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__matvec() {
  if (pays()) return PyModule_Create(&definition);
  PyErr_SetString(PyExc_ImportError, "this module is for AMD processors with AVX2");
  return nullptr;
}
