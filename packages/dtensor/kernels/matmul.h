// A product of float32 matrices of which one size is small, for x86-64 with AVX2.
//
// The small size is a layer's tokens. Its weight, or the weight's gradient, is then the one large
// matrix and is not in the cache. That matrix is passed over once, and fetched while the arithmetic
// runs. An element's order of summation depends on the length of its sum alone.

#pragma once

#include <Python.h>
#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#define MATMUL_AVX2 __attribute__((target("avx2,fma")))

namespace matmul {

using Size = Py_ssize_t;

// A tile of the result fills 12 of the 16 vector registers.
constexpr Size kLanes = 8, kTileRows = 6, kTileColumns = 2 * kLanes;
// A panel is the part of the right matrix that a tile needs, copied in the order of its use. It
// takes half of the first cache, and all panels together half of the second.
constexpr Size kDepth = 256, kPanelFloats = 16 * kDepth * kTileColumns;

struct Matrix {
  const float* data;
  Size down, across;  // The strides, in elements.

  Matrix from(Size row, Size column) const {
    return {data + row * down + column * across, down, across};
  }
  float at(Size row, Size column) const { return data[row * down + column * across]; }
};

// Where a tile goes in the result.
struct Target {
  float* data;
  Size down, columns;
  bool adds;
};

// The rows of the next tile. Fewer than four would leave the core waiting for each sum.
inline Size next_height(Size remaining) {
  if (remaining <= kTileRows) return remaining;
  return remaining < kTileRows + 4 ? 4 : kTileRows;
}

// Inlined, so that the callers' strides are constants.
template <Size kRows = kTileRows>
[[gnu::always_inline]] MATMUL_AVX2 inline void tile(Matrix left, const float* panel, Size height,
                                                    Size depth, Target target) {
  if constexpr (kRows > 1) {
    if (height < kRows) return tile<kRows - 1>(left, panel, height, depth, target);
  }
  __m256 sums[kRows][2];
#pragma GCC unroll 6
  for (Size i = 0; i < kRows; ++i) {
    sums[i][0] = sums[i][1] = _mm256_setzero_ps();
    _mm_prefetch(target.data + i * target.down, _MM_HINT_T0);
  }
#pragma GCC unroll 4
  for (Size k = 0; k < depth; ++k) {
    const __m256 low = _mm256_load_ps(panel + k * kTileColumns);
    const __m256 high = _mm256_load_ps(panel + k * kTileColumns + kLanes);
#pragma GCC unroll 6
    for (Size i = 0; i < kRows; ++i) {
      const __m256 factor = _mm256_set1_ps(left.at(i, k));
      sums[i][0] = _mm256_fmadd_ps(factor, low, sums[i][0]);
      sums[i][1] = _mm256_fmadd_ps(factor, high, sums[i][1]);
    }
  }
#pragma GCC unroll 6
  for (Size i = 0; i < kRows; ++i) {
    float* row = target.data + i * target.down;
    if (target.columns == kTileColumns) {
      _mm256_storeu_ps(row, target.adds ? _mm256_loadu_ps(row) + sums[i][0] : sums[i][0]);
      row += kLanes;
      _mm256_storeu_ps(row, target.adds ? _mm256_loadu_ps(row) + sums[i][1] : sums[i][1]);
    } else {
      float found[kTileColumns];
      _mm256_storeu_ps(found, sums[i][0]);
      _mm256_storeu_ps(found + kLanes, sums[i][1]);
      for (Size j = 0; j < target.columns; ++j) row[j] = target.adds ? row[j] + found[j] : found[j];
    }
  }
}

// Copies 4 rows by 8 columns into a panel, from a matrix whose columns are contiguous.
MATMUL_AVX2 inline void transpose(Matrix source, float* panel) {
  __m256 pairs[4];  // Columns j and j + 4.
  for (Size j = 0; j < 4; ++j) {
    const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(source.from(0, j).data));
    pairs[j] = _mm256_insertf128_ps(low, _mm_loadu_ps(source.from(0, j + 4).data), 1);
  }
  const __m256 mixed[2][2] = {
      {_mm256_unpacklo_ps(pairs[0], pairs[1]), _mm256_unpacklo_ps(pairs[2], pairs[3])},
      {_mm256_unpackhi_ps(pairs[0], pairs[1]), _mm256_unpackhi_ps(pairs[2], pairs[3])}};
  for (const auto& [first, second] : mixed) {
    _mm256_store_ps(panel, _mm256_shuffle_ps(first, second, _MM_SHUFFLE(1, 0, 1, 0)));
    panel += kTileColumns;
    _mm256_store_ps(panel, _mm256_shuffle_ps(first, second, _MM_SHUFFLE(3, 2, 3, 2)));
    panel += kTileColumns;
  }
}

// Columns that `source` lacks become zeros.
MATMUL_AVX2 inline void fill_panel(Matrix source, Size depth, Size columns, float* panel) {
  Size k = 0;
  if (columns == kTileColumns && source.across == 1) {
    for (; k < depth; ++k) {
      const float* row = source.from(k, 0).data;
      _mm256_store_ps(panel + k * kTileColumns, _mm256_loadu_ps(row));
      _mm256_store_ps(panel + k * kTileColumns + kLanes, _mm256_loadu_ps(row + kLanes));
    }
  } else if (columns == kTileColumns && source.down == 1) {
    for (; k + 4 <= depth; k += 4) {
      transpose(source.from(k, 0), panel + k * kTileColumns);
      transpose(source.from(k, kLanes), panel + k * kTileColumns + kLanes);
    }
  }
  for (; k < depth; ++k) {
    for (Size j = 0; j < kTileColumns; ++j) {
      panel[k * kTileColumns + j] = j < columns ? source.at(k, j) : 0;
    }
  }
}

// Asks for some cache lines of the panel after `source`'s. Past the matrix, that does not fault.
inline void fetch_next_panel(Matrix source, Size first, Size last) {
  for (Size line = first; line < last; ++line) {
    const Size column = source.down == 1 ? line % kTileColumns : 0;
    const Size offset = (line - column) * source.down + (kTileColumns + column) * source.across;
    const auto address = reinterpret_cast<std::uintptr_t>(source.data) + offset * sizeof(float);
    _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1);
  }
}

// For few rows, each contiguous: `left` stays in the cache while `right` passes by in panels.
MATMUL_AVX2 inline void by_panels(Matrix left, Matrix right, Size rows, Size depth, Target all,
                                  float* panel) {
  const Size lines = depth * kTileRows / rows + 1;  // What one tile fetches.
  for (Size column = 0; column < all.columns; column += kTileColumns) {
    const Size columns = std::min(kTileColumns, all.columns - column);
    fill_panel(right.from(0, column), depth, columns, panel);
    for (Size row = 0, line = 0, height; row < rows; row += height, line += lines) {
      height = next_height(rows - row);
      fetch_next_panel(right.from(0, column), line, std::min(line + lines, depth));
      const Target target = {all.data + row * all.down + column, all.down, columns, all.adds};
      tile({left.from(row, 0).data, left.down, 1}, panel, height, depth, target);
    }
  }
}

// For short sums: `right` stays in the cache while the result is written row by row.
MATMUL_AVX2 inline void by_rows(Matrix left, Matrix right, Size rows, Size depth, Target all,
                                float* panels) {
  const Size most = kPanelFloats / (depth * kTileColumns) * kTileColumns;
  float strip[kDepth * kTileRows];
  for (Size first = 0; first < all.columns; first += most) {
    const Size width = std::min(most, all.columns - first);
    for (Size j = 0; j < width; j += kTileColumns) {
      const Size columns = std::min(kTileColumns, width - j);
      fill_panel(right.from(0, first + j), depth, columns, panels + j * depth);
    }
    for (Size row = 0, height; row < rows; row += height) {
      height = next_height(rows - row);
      for (Size k = 0; k < depth; ++k) {
        if (height == kTileRows && left.down == 1) {
          std::memcpy(strip + k * kTileRows, left.from(row, k).data, kTileRows * sizeof(float));
        } else {
          for (Size i = 0; i < height; ++i) strip[k * kTileRows + i] = left.at(row + i, k);
        }
      }
      for (Size j = 0; j < width; j += kTileColumns) {
        const Size columns = std::min(kTileColumns, width - j);
        const Target target = {all.data + row * all.down + first + j, all.down, columns, all.adds};
        tile({strip, 1, kTileRows}, panels + j * depth, height, depth, target);
      }
    }
  }
}

// `result` is in row-major order. No size may be 0.
inline void product(Matrix left, Matrix right, float* result, Size rows, Size depth, Size columns) {
  alignas(64) thread_local float panels[kPanelFloats];
  const auto multiply = left.across == 1 ? by_panels : by_rows;
  for (Size k = 0; k < depth; k += kDepth) {
    const Target all = {result, columns, columns, k > 0};
    multiply(left.from(0, k), right.from(k, 0), rows, std::min(kDepth, depth - k), all, panels);
  }
}

}  // namespace matmul
