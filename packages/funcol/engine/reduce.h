// Elementwise reductions, and the choice of their instruction set at run time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace funcol {

// `_transports/plan.py` lists both enumerations in the same order.
enum class Element : std::uint64_t {
  kBool, kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64,
  kFloat16, kBFloat16, kFloat32, kFloat64, kComplex32, kComplex64, kComplex128,
};
enum class Reduction : std::uint64_t { kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor };

// Combines two or more parts of `bytes` each, left to right, into a target that is one of them or
// overlaps none.
using Kernel = void (*)(void* target, const void* const* parts, int part_count, std::size_t bytes);

// Returns null where the reduction is not defined for the element.
using KernelFinder = Kernel (*)(Element, Reduction);

Kernel portable_kernel(Element, Reduction);
Kernel avx2_kernel(Element, Reduction);
Kernel avx512_kernel(Element, Reduction);

struct InstructionSet {
  const char* name;
  KernelFinder find_kernel;
};

// The instruction sets that this CPU runs, best first. Returns null past the last.
const InstructionSet* supported_instruction_set(int index);

}  // namespace funcol
