// A float32 matrix times a vector, for x86-64 with AVX2.

#pragma once

#include <Python.h>
#include <immintrin.h>

#include <cstdint>

namespace matvec {

constexpr Py_ssize_t kLanes = 8, kLine = 2 * kLanes, kBands = 4;
constexpr std::uintptr_t kAheadBytes = 512;

// The products of `kRows` rows, each `apart` rows after the last. A row's order of summation does
// not depend on `kRows`.
template <Py_ssize_t kRows>
__attribute__((target("avx2,fma"))) void dots(const float* first, const float* vector,
                                              float* result, Py_ssize_t apart, Py_ssize_t length) {
  __m256 sums[kRows][2] = {};
  Py_ssize_t at = 0;
  for (; at + kLine <= length; at += kLine) {
    const __m256 low = _mm256_loadu_ps(vector + at), high = _mm256_loadu_ps(vector + at + kLanes);
#pragma GCC unroll 4
    for (Py_ssize_t i = 0; i < kRows; ++i) {
      const float* line = first + i * apart * length + at;
      // A weight is read once a token, so it is kept from evicting the interpreter's data. A
      // prefetch past the matrix's end does not fault.
      const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(line) + kAheadBytes;
      _mm_prefetch(reinterpret_cast<const char*>(ahead), _MM_HINT_NTA);
      sums[i][0] = _mm256_fmadd_ps(_mm256_loadu_ps(line), low, sums[i][0]);
      sums[i][1] = _mm256_fmadd_ps(_mm256_loadu_ps(line + kLanes), high, sums[i][1]);
    }
  }
#pragma GCC unroll 4
  for (Py_ssize_t i = 0; i < kRows; ++i) {
    const __m256 lanes = sums[i][0] + sums[i][1];
    const __m128 half = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    float sum = (half[0] + half[1]) + (half[2] + half[3]);
    const float* row = first + i * apart * length;
    for (Py_ssize_t rest = at; rest < length; ++rest) sum += row[rest] * vector[rest];
    result[i * apart] = sum;
  }
}

// A core draws more from memory in several streams than in one, so bands of rows are read abreast.
inline void product(const float* matrix, const float* vector, float* result, Py_ssize_t rows,
                    Py_ssize_t columns) {
  const Py_ssize_t band = rows / kBands;
  for (Py_ssize_t row = 0; row < band; ++row) {
    dots<kBands>(matrix + row * columns, vector, result + row, band, columns);
  }
  for (Py_ssize_t row = band * kBands; row < rows; ++row) {
    dots<1>(matrix + row * columns, vector, result + row, 0, columns);
  }
}

}  // namespace matvec
