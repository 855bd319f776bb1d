// The reduction kernels: branch-free loops that the compiler vectorises for each instruction set.
//
// Everything here has internal linkage, and no function of the standard library's headers is
// instantiated. The linker merges those, and could hand an AVX-512 copy to a CPU without it.

#include <cstring>
#include <type_traits>

#include "reduce.h"

namespace funcol {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
struct Complex {
  T real, imag;
};

// A format says how an element is stored, and in what type it is accumulated.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

struct Bool : Plain<std::uint8_t> {
  static std::uint8_t widen(std::uint8_t value) { return value != 0; }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static float widen(Stored value) { return bit_cast<float>(std::uint32_t{value} << 16); }
  static Stored narrow(float value) {
    const auto bits = bit_cast<std::uint32_t>(value);
    const std::uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<Stored>(value != value ? 0x7fc0 : nearest_even);
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;
  // The difference between the two exponent biases, in a float's exponent field.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static float widen(Stored value) {
    const std::int32_t magnitude = value & 0x7fff;
    std::uint32_t bits = (magnitude << 13) + kRebias;
    bits += magnitude >= 0x7c00 ? kRebias : 0;  // Infinity and NaN: the exponent is all ones.
    const auto subnormal = bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    bits = magnitude < 0x0400 ? subnormal : bits;
    return bit_cast<float>(bits | (std::uint32_t{value} & 0x8000) << 16);
  }

  static Stored narrow(float value) {
    const auto bits = bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    std::uint32_t half = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Floats from 0.5 up are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    const std::uint32_t subnormal =
        bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<std::uint32_t>(0.5f);
    half = magnitude < bit_cast<std::uint32_t>(0x1p-14f) ? subnormal : half;
    half = magnitude >= bit_cast<std::uint32_t>(0x1p16f) ? 0x7c00 : half;
    half = magnitude > 0x7f800000 ? 0x7e00 : half;
    return static_cast<Stored>(half | ((bits >> 16) & 0x8000));
  }
};

template <class Format>
struct Pair {
  using Stored = Complex<typename Format::Stored>;
  using Wide = Complex<typename Format::Wide>;
  static Wide widen(Stored z) { return {Format::widen(z.real), Format::widen(z.imag)}; }
  static Stored narrow(Wide z) { return {Format::narrow(z.real), Format::narrow(z.imag)}; }
};

template <Reduction R, class T>
T combine(T a, T b) {
  if constexpr (R == Reduction::kSum || R == Reduction::kAvg) {
    return a + b;
  } else if constexpr (R == Reduction::kProduct) {
    // Without `1u`, narrow unsigned types are multiplied as `int`, which must not overflow.
    return 1u * a * b;
  } else if constexpr (R == Reduction::kMin) {
    return (a < b) | (a != a) ? a : b;  // A NaN on either side wins.
  } else if constexpr (R == Reduction::kMax) {
    return (a > b) | (a != a) ? a : b;
  } else if constexpr (R == Reduction::kAnd) {
    return a & b;
  } else if constexpr (R == Reduction::kOr) {
    return a | b;
  } else {
    return a ^ b;
  }
}

template <Reduction R, class T>
Complex<T> combine(Complex<T> a, Complex<T> b) {
  static_assert(R == Reduction::kProduct, "complex sums are sums of their components");
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

template <class Format, Reduction R>
void reduce(void* target, const void* const* parts, int part_count, std::size_t bytes) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  const std::size_t count = bytes / sizeof(Stored);
  const auto part = [parts](int index) { return static_cast<const Stored*>(parts[index]); };
  const auto finish = [part_count](Wide total) {
    if constexpr (R == Reduction::kAvg) total /= static_cast<Wide>(part_count);
    return Format::narrow(total);
  };
  Stored* __restrict out = static_cast<Stored*>(target);
  const Stored* __restrict first = part(0);
  const Stored* __restrict last = part(part_count - 1);

  if (part_count == 2) {
    for (std::size_t i = 0; i < count; ++i) {
      out[i] = finish(combine<R>(Format::widen(first[i]), Format::widen(last[i])));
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
      const Stored* __restrict next = part(index) + start;
      for (std::size_t i = 0; i < length; ++i) {
        totals[i] = combine<R>(totals[i], Format::widen(next[i]));
      }
    }
    for (std::size_t i = 0; i < length; ++i) {
      out[start + i] = finish(combine<R>(totals[i], Format::widen(last[start + i])));
    }
  }
}

Kernel for_bool(Reduction reduction) {
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kMax:
    case Reduction::kOr: return reduce<Bool, Reduction::kOr>;
    case Reduction::kProduct:
    case Reduction::kMin:
    case Reduction::kAnd: return reduce<Bool, Reduction::kAnd>;
    case Reduction::kXor: return reduce<Bool, Reduction::kXor>;
    default: return nullptr;
  }
}

template <class T>
Kernel for_integer(Reduction reduction) {
  // Only order depends on the sign, and only unsigned arithmetic may wrap around.
  using Bits = Plain<std::make_unsigned_t<T>>;
  switch (reduction) {
    case Reduction::kSum: return reduce<Bits, Reduction::kSum>;
    case Reduction::kProduct: return reduce<Bits, Reduction::kProduct>;
    case Reduction::kMin: return reduce<Plain<T>, Reduction::kMin>;
    case Reduction::kMax: return reduce<Plain<T>, Reduction::kMax>;
    case Reduction::kAnd: return reduce<Bits, Reduction::kAnd>;
    case Reduction::kOr: return reduce<Bits, Reduction::kOr>;
    case Reduction::kXor: return reduce<Bits, Reduction::kXor>;
    default: return nullptr;
  }
}

template <class Format>
Kernel for_real(Reduction reduction) {
  switch (reduction) {
    case Reduction::kSum: return reduce<Format, Reduction::kSum>;
    case Reduction::kAvg: return reduce<Format, Reduction::kAvg>;
    case Reduction::kProduct: return reduce<Format, Reduction::kProduct>;
    case Reduction::kMin: return reduce<Format, Reduction::kMin>;
    case Reduction::kMax: return reduce<Format, Reduction::kMax>;
    default: return nullptr;
  }
}

template <class Format>
Kernel for_complex(Reduction reduction) {
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kAvg: return for_real<Format>(reduction);
    case Reduction::kProduct: return reduce<Pair<Format>, Reduction::kProduct>;
    default: return nullptr;
  }
}

}  // namespace

Kernel FUNCOL_KERNELS(Element element, Reduction reduction) {
  switch (element) {
    case Element::kBool: return for_bool(reduction);
    case Element::kInt8: return for_integer<std::int8_t>(reduction);
    case Element::kInt16: return for_integer<std::int16_t>(reduction);
    case Element::kInt32: return for_integer<std::int32_t>(reduction);
    case Element::kInt64: return for_integer<std::int64_t>(reduction);
    case Element::kUInt8: return for_integer<std::uint8_t>(reduction);
    case Element::kUInt16: return for_integer<std::uint16_t>(reduction);
    case Element::kUInt32: return for_integer<std::uint32_t>(reduction);
    case Element::kUInt64: return for_integer<std::uint64_t>(reduction);
    case Element::kFloat16: return for_real<Float16>(reduction);
    case Element::kBFloat16: return for_real<BFloat16>(reduction);
    case Element::kFloat32: return for_real<Plain<float>>(reduction);
    case Element::kFloat64: return for_real<Plain<double>>(reduction);
    case Element::kComplex32: return for_complex<Float16>(reduction);
    case Element::kComplex64: return for_complex<Plain<float>>(reduction);
    case Element::kComplex128: return for_complex<Plain<double>>(reduction);
  }
  return nullptr;
}

}  // namespace funcol
