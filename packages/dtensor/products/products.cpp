// The products of a linear layer, for AMD processors. See _rules/products.py, which checks the
// operands: these functions take bare addresses.

#include <Python.h>

#include "matmul.h"
#include "matvec.h"

namespace {

float* floats(unsigned long long address) { return reinterpret_cast<float*>(address); }

PyObject* times_vector(PyObject*, PyObject* args) {
  unsigned long long matrix, vector, result;
  Py_ssize_t rows, columns;
  if (!PyArg_ParseTuple(args, "KKKnn", &matrix, &vector, &result, &rows, &columns)) return nullptr;
  PyThreadState* state = PyEval_SaveThread();
  matvec::product(floats(matrix), floats(vector), floats(result), rows, columns);
  PyEval_RestoreThread(state);
  return Py_NewRef(Py_None);
}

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

PyMethodDef methods[] = {{"times_vector", times_vector, METH_VARARGS, nullptr},
                         {"times_matrix", times_matrix, METH_VARARGS, nullptr},
                         {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_products", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

bool pays() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

}  // namespace

PyMODINIT_FUNC PyInit__products() {
  if (pays()) return PyModule_Create(&definition);
  PyErr_SetString(PyExc_ImportError, "this module is for AMD processors with AVX2");
  return nullptr;
}
