// The reduction kernels: branch-free loops that the compiler vectorises for each instruction set.
//
// Everything here has internal linkage, and no function of the standard library's headers is
// instantiated. The linker merges those, and could hand an AVX-512 copy to a CPU without it.

#include "formats.h"

// The target may be one of the parts, so it is not `restrict`. But no element depends on another.
#ifdef __clang__
#define FUNCOL_ELEMENTWISE _Pragma("clang loop vectorize(assume_safety)")
#else
#define FUNCOL_ELEMENTWISE _Pragma("GCC ivdep")
#endif

namespace funcol {
namespace {

template <class Format, Reduction R>
void reduce(void* target, const void* const* parts, int part_count, std::size_t bytes) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  const std::size_t count = bytes / sizeof(Stored);
  const auto part = [parts](int index) { return static_cast<const Stored*>(parts[index]); };
  const auto stored = [part_count](Wide total) { return finish<Format, R>(total, part_count); };
  Stored* out = static_cast<Stored*>(target);
  const Stored* first = part(0);
  const Stored* last = part(part_count - 1);

  if (part_count == 2) {
    FUNCOL_ELEMENTWISE
    for (std::size_t i = 0; i < count; ++i) {
      out[i] = stored(combine<R>(Format::widen(first[i]), Format::widen(last[i])));
    }
    return;
  }
  // The running totals of a block stay in the first-level cache while the parts stream past.
  constexpr std::size_t kBlock = 4096 / sizeof(Wide);
  alignas(64) Wide totals[kBlock];
  for (std::size_t start = 0; start < count; start += kBlock) {
    const std::size_t length = count - start < kBlock ? count - start : kBlock;
    for (std::size_t i = 0; i < length; ++i) totals[i] = Format::widen(first[start + i]);
    for (int index = 1; index < part_count - 1; ++index) {
      const Stored* next = part(index) + start;
      for (std::size_t i = 0; i < length; ++i) {
        totals[i] = combine<R>(totals[i], Format::widen(next[i]));
      }
    }
    FUNCOL_ELEMENTWISE
    for (std::size_t i = 0; i < length; ++i) {
      out[start + i] = stored(combine<R>(totals[i], Format::widen(last[start + i])));
    }
  }
}

struct Instantiate {
  template <class Format, Reduction R>
  Kernel operator()(Way<Format, R>) const {
    return reduce<Format, R>;
  }
  Kernel operator()() const { return nullptr; }
};

}  // namespace

// CMake defines the name as one of those in `reduce.h`, once for each instruction set.
Kernel FUNCOL_KERNELS(Element element, Reduction reduction) {
  return with_way(element, reduction, Instantiate{});
}

}  // namespace funcol
