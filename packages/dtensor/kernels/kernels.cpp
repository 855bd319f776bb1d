// The loop over a list of kernels. It is compiled once for each instruction set, as KERNELS_RUN.

#include "attention.h"
#include "maps.h"
#include "products.h"

namespace kernels {
namespace {

template <class T>
bool run_as(Kernel& kernel, const Machine& machine) {
  return kernel.repeat(3, [&] {
    kernel.kind == kProduct ? products<T>(kernel, machine) : attention<T>(kernel);
    return true;
  });
}

bool run(Kernel& kernel, const Machine& machine) {
  if (kernel.kind == kMap) return kernel.repeat(1, [&] { return map_row(kernel); });
  const bool is_wide = kernel.operands[0].type == kFloat32;
  return is_wide ? run_as<float>(kernel, machine) : run_as<BFloat16>(kernel, machine);
}

}  // namespace

bool KERNELS_RUN(const Word* words, const Word* end, char* const* slots, const Machine& machine) {
  while (words != end) {
    Kernel kernel(words, slots);
    if (!run(kernel, machine)) return false;
    words = kernel.end;
  }
  return true;
}

}  // namespace kernels
