#include "reduce.h"

#include <vector>

namespace funcol {
namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef FUNCOL_X86_KERNELS
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512_kernel});
  }
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", avx2_kernel});
#endif
  sets.push_back({"portable", portable_kernel});
  return sets;
}

}  // namespace

const InstructionSet* supported_instruction_set(int index) {
  static const std::vector<InstructionSet> sets = detect();
  return index < static_cast<int>(sets.size()) ? &sets[index] : nullptr;
}

}  // namespace funcol
