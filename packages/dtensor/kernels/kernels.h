// Kernels for small tensors, which run one after another with no Python between them.
//
// A list of them is a row of 64-bit words, which _capture/encoding.py writes and has checked:
//
//   kind, rank, count of operands, count of options, sizes[rank],
//   for each operand: slot, type, offset in bytes, strides[rank] in elements,
//   options.
//
// An operand's address is its slot's plus its offset. A kernel works on the last dimensions, and is
// repeated over the others.

#pragma once

#include <cstdint>

namespace kernels {

using Word = std::int64_t;

constexpr int kMostDims = 12, kMostOperands = 16, kMostRegisters = 48, kMostRows = 32;

enum Kind : Word { kMap, kProduct, kAttention };
enum Type : Word { kFloat32, kBFloat16, kBool, kInt64 };

struct Machine {
  bool is_amd = false;  // It chooses how weights are fetched.
  // `GOMP_parallel`, of the OpenMP library that has PyTorch's threads. It may be null.
  void (*in_parallel)(void (*work)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
};

// False if an index was out of range.
using Run = bool(const Word* words, const Word* end, char* const* slots, const Machine& machine);

// One source, compiled for each instruction set.
Run portable, avx2, avx512;

}  // namespace kernels
