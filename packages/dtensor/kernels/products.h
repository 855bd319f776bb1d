// A few rows times a matrix, at the speed at which the matrix can be read. Sums are in float32.
//
// The last dimensions are the rows, the columns and the depth. The first operand is the rows. Each
// product of them then has a result, a matrix and perhaps a bias. The options are the number of
// threads, and then for each product its number of columns and whether it has a bias.

#pragma once

#include "vectors.h"

namespace kernels {
namespace {

// A core draws more from memory in several streams than in one, so bands are read abreast.
constexpr Word kBands = 4, kAheadBytes = 1024;
// So many rows' sums fit the registers.
constexpr Word kRowsAtOnce = kLanes == 16 ? 4 : 2;

// Lines of consecutive elements, each `apart` from the last.
template <class T>
struct Lines {
  const T* first;
  Word apart, count;
  // They are read once a token, and are kept from evicting the interpreter's data.
  bool is_streamed = false;

  const T* operator[](Word line) const { return first + line * apart; }

  // A prefetch past the end does not fault.
  void fetch_ahead(const T* at) const {
    const auto ahead = reinterpret_cast<std::uintptr_t>(at) + kAheadBytes;
    for (unsigned line = 0; is_streamed && line < kPair * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line), 0, 0);
    }
  }
};

// The order of a sum depends on neither `kRows` nor `kLines`.
template <Word kRows, Word kLines, class T, class Emit>
void dot_tile(Lines<T> rows, Word row, Lines<T> matrix, Word line, Word band, Word depth,
              Emit emit) {
  Floats sums[kRows][kLines] = {};
  const auto add = [&](Word at, auto... count) __attribute__((always_inline)) {
    Pair given[kRows];
#pragma GCC unroll 4
    for (Word r = 0; r < kRows; ++r) given[r] = pair_at(rows[row + r] + at, count...);
#pragma GCC unroll 4
    for (Word l = 0; l < kLines; ++l) {
      matrix.fetch_ahead(matrix[line + l * band] + at);
      const Pair weights = pair_at(matrix[line + l * band] + at, count...);
#pragma GCC unroll 4
      for (Word r = 0; r < kRows; ++r) {
        sums[r][l] = multiply_add(weights.first, given[r].first, sums[r][l]);
        sums[r][l] = multiply_add(weights.second, given[r].second, sums[r][l]);
      }
    }
  };
  Word at = 0;
  for (; at + kPair <= depth; at += kPair) add(at);
  if (at < depth) add(at, depth - at);
#pragma GCC unroll 4
  for (Word r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (Word l = 0; l < kLines; ++l) emit(row + r, line + l * band, sum_of(sums[r][l]));
  }
}

template <Word kLines, class T, class Emit>
void dot_lines(Lines<T> rows, Lines<T> matrix, Word line, Word band, Word depth, Emit emit) {
  Word row = 0;
  for (; row + kRowsAtOnce <= rows.count; row += kRowsAtOnce) {
    dot_tile<kRowsAtOnce, kLines>(rows, row, matrix, line, band, depth, emit);
  }
  for (; row < rows.count; ++row) dot_tile<1, kLines>(rows, row, matrix, line, band, depth, emit);
}

// Each line of the matrix is a column of the product. Calls `emit(row, column, sum)`.
template <class T, class Emit>
void dots(Lines<T> rows, Lines<T> matrix, Word depth, Emit emit) {
  const Word band = matrix.count / kBands;
  for (Word line = 0; line < band; ++line) dot_lines<kBands>(rows, matrix, line, band, depth, emit);
  for (Word line = band * kBands; line < matrix.count; ++line) {
    dot_lines<1>(rows, matrix, line, 0, depth, emit);
  }
}

template <Word kLines, class Factor, class T>
void add_lines(const Factor* row, Lines<T> matrix, Word line, Word band, Word width, Pair* sums) {
  Floats factors[kLines];
  for (Word l = 0; l < kLines; ++l) factors[l] = float(row[line + l * band]) - Floats{};
  const auto add = [&](Word at, auto... count) __attribute__((always_inline)) {
    Pair sum = sums[at / kPair];
#pragma GCC unroll 4
    for (Word l = 0; l < kLines; ++l) {
      matrix.fetch_ahead(matrix[line + l * band] + at);
      const Pair weights = pair_at(matrix[line + l * band] + at, count...);
      sum.first = multiply_add(weights.first, factors[l], sum.first);
      sum.second = multiply_add(weights.second, factors[l], sum.second);
    }
    sums[at / kPair] = sum;
  };
  Word at = 0;
  for (; at + kPair <= width; at += kPair) add(at);
  if (at < width) add(at, width - at);
}

// The same, where each line of the matrix is a step in depth, which a row's element multiplies.
template <class Factor, class T, class Emit>
void weighted_sums(Lines<Factor> rows, Lines<T> matrix, Word columns, Emit emit) {
  constexpr Word kPairs = 4096 / kPair;  // They stay in the first cache.
  Pair sums[kPairs];
  const Word most = kPairs / rows.count * kPair, band = matrix.count / kBands;
  for (Word first = 0; first < columns; first += most, matrix.first += most) {
    const Word width = least(most, columns - first), pairs = (width + kPair - 1) / kPair;
    std::memset(sums, 0, rows.count * pairs * sizeof(Pair));
    for (Word line = 0; line < band; ++line) {
      for (Word r = 0; r < rows.count; ++r) {
        add_lines<kBands>(rows[r], matrix, line, band, width, sums + r * pairs);
      }
    }
    for (Word r = 0; r < rows.count; ++r) {
      for (Word line = band * kBands; line < matrix.count; ++line) {
        add_lines<1>(rows[r], matrix, line, 0, width, sums + r * pairs);
      }
      const auto* row = reinterpret_cast<const float*>(sums + r * pairs);
      for (Word at = 0; at < width; ++at) emit(r, first + at, row[place_in_pairs<T>(at)]);
    }
  }
}

// One of `shares` parts of each product's columns. A column's bits do not depend on which it is in.
template <class T>
void share_of_products(const Kernel& kernel, Word share, Word shares, bool is_amd) {
  // A smaller matrix may well stay in the cache.
  constexpr Word kFewestStreamed = 1 << 15;
  const Word depth = kernel.size(1);
  const Lines<T> rows{kernel.operands[0].as<T>(), kernel.operands[0].stride(3), kernel.size(3)};
  const Operand* next = kernel.operands + 1;
  for (const Word* option = kernel.options + 1; option != kernel.end; option += 2) {
    const Operand &result = *next++, &matrix = *next++, *bias = option[1] ? next++ : nullptr;
    const Word pairs = (option[0] + kPair - 1) / kPair, first = pairs * share / shares * kPair;
    const Word columns = least(pairs * (share + 1) / shares * kPair, option[0]) - first;
    const auto emit = [&](Word row, Word column, float sum) {
      if (bias) sum += bias->get(row * bias->stride(3) + (first + column) * bias->stride(2));
      result.set(row * result.stride(3) + (first + column) * result.stride(2), sum);
    };
    const T* const start = matrix.as<T>() + first * matrix.stride(2);
    const bool is_streamed = is_amd && option[0] * depth >= kFewestStreamed;
    if (matrix.stride(1) == 1) {
      dots(rows, {start, matrix.stride(2), columns, is_streamed}, depth, emit);
    } else {
      weighted_sums(rows, Lines<T>{start, matrix.stride(1), depth, is_streamed}, columns, emit);
    }
  }
}

template <class T>
void products(const Kernel& kernel, const Machine& machine) {
  struct Job {
    const Kernel& kernel;
    bool is_amd;
    Word shares, taken;
  } job{kernel, machine.is_amd, kernel.options[0], 0};
  const auto work = [](void* data) {
    Job& job = *static_cast<Job*>(data);
    // OpenMP may give fewer threads than it is asked for.
    for (Word share; (share = __atomic_fetch_add(&job.taken, 1, __ATOMIC_RELAXED)) < job.shares;) {
      share_of_products<T>(job.kernel, share, job.shares, job.is_amd);
    }
  };
  job.shares == 1 ? work(&job) : machine.in_parallel(work, &job, job.shares, 0);
}

}  // namespace
}  // namespace kernels
