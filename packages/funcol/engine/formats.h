// The arithmetic of every element type and reduction, for the CPU's kernels and the GPU's.
//
// Everything here has internal linkage, for the reason that `kernels.cpp` gives.
#pragma once

#include <cstring>
#include <type_traits>

#include "reduce.h"

#ifdef __CUDACC__
#define FUNCOL_DEVICE __device__ __forceinline__
#define FUNCOL_UNROLL _Pragma("unroll")
#define FUNCOL_NO_UNROLL _Pragma("unroll 1")
#else
#define FUNCOL_DEVICE inline
#define FUNCOL_UNROLL
#define FUNCOL_NO_UNROLL
#endif

namespace funcol {
namespace {

template <class To, class From>
FUNCOL_DEVICE To bit_cast(From from) {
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
  FUNCOL_DEVICE static T widen(T value) { return value; }
  FUNCOL_DEVICE static T narrow(T value) { return value; }
};

struct Bool : Plain<std::uint8_t> {
  FUNCOL_DEVICE static std::uint8_t widen(std::uint8_t value) { return value != 0; }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;
  FUNCOL_DEVICE static float widen(Stored value) {
    return bit_cast<float>(std::uint32_t{value} << 16);
  }
  FUNCOL_DEVICE static Stored narrow(float value) {
    const auto bits = bit_cast<std::uint32_t>(value);
    const std::uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<Stored>(value != value ? 0x7fc0 : nearest_even);
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;
#ifdef __CUDA_ARCH__
  FUNCOL_DEVICE static float widen(Stored value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  }

  FUNCOL_DEVICE static Stored narrow(float value) {
    Stored half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
  }
#else
  // The difference between the two exponent biases, in a float's exponent field.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  FUNCOL_DEVICE static float widen(Stored value) {
    const std::int32_t magnitude = value & 0x7fff;
    std::uint32_t bits = (magnitude << 13) + kRebias;
    bits += magnitude >= 0x7c00 ? kRebias : 0;  // Infinity and NaN: the exponent is all ones.
    const auto subnormal = bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    bits = magnitude < 0x0400 ? subnormal : bits;
    return bit_cast<float>(bits | (std::uint32_t{value} & 0x8000) << 16);
  }

  FUNCOL_DEVICE static Stored narrow(float value) {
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
#endif
};

// A complex number whose two components have this format.
template <class Format>
struct Pair {
  using Stored = Complex<typename Format::Stored>;
  using Wide = Complex<typename Format::Wide>;
  FUNCOL_DEVICE static Wide widen(Stored z) {
    return {Format::widen(z.real), Format::widen(z.imag)};
  }
  FUNCOL_DEVICE static Stored narrow(Wide z) {
    return {Format::narrow(z.real), Format::narrow(z.imag)};
  }
};

template <Reduction R, class T>
FUNCOL_DEVICE T combine(T a, T b) {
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
FUNCOL_DEVICE Complex<T> combine(Complex<T> a, Complex<T> b) {
  static_assert(R == Reduction::kProduct, "complex sums are sums of their components");
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

template <class Format, Reduction R>
FUNCOL_DEVICE typename Format::Stored finish(typename Format::Wide total,
                                             [[maybe_unused]] int part_count) {
  if constexpr (R == Reduction::kAvg) total /= static_cast<typename Format::Wide>(part_count);
  return Format::narrow(total);
}

// A format and a reduction as one type, by which a choice at run time picks compiled code.
template <class Format, Reduction R>
struct Way {};

template <class Use>
FUNCOL_DEVICE auto for_bool(Reduction reduction, const Use& use) {
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kMax:
    case Reduction::kOr: return use(Way<Bool, Reduction::kOr>{});
    case Reduction::kProduct:
    case Reduction::kMin:
    case Reduction::kAnd: return use(Way<Bool, Reduction::kAnd>{});
    case Reduction::kXor: return use(Way<Bool, Reduction::kXor>{});
    default: return use();
  }
}

template <class T, class Use>
FUNCOL_DEVICE auto for_integer(Reduction reduction, const Use& use) {
  // Only order depends on the sign, and only unsigned arithmetic may wrap around.
  using Bits = Plain<std::make_unsigned_t<T>>;
  switch (reduction) {
    case Reduction::kSum: return use(Way<Bits, Reduction::kSum>{});
    case Reduction::kProduct: return use(Way<Bits, Reduction::kProduct>{});
    case Reduction::kMin: return use(Way<Plain<T>, Reduction::kMin>{});
    case Reduction::kMax: return use(Way<Plain<T>, Reduction::kMax>{});
    case Reduction::kAnd: return use(Way<Bits, Reduction::kAnd>{});
    case Reduction::kOr: return use(Way<Bits, Reduction::kOr>{});
    case Reduction::kXor: return use(Way<Bits, Reduction::kXor>{});
    default: return use();
  }
}

template <class Format, class Use>
FUNCOL_DEVICE auto for_real(Reduction reduction, const Use& use) {
  switch (reduction) {
    case Reduction::kSum: return use(Way<Format, Reduction::kSum>{});
    case Reduction::kAvg: return use(Way<Format, Reduction::kAvg>{});
    case Reduction::kProduct: return use(Way<Format, Reduction::kProduct>{});
    case Reduction::kMin: return use(Way<Format, Reduction::kMin>{});
    case Reduction::kMax: return use(Way<Format, Reduction::kMax>{});
    default: return use();
  }
}

template <class Format, class Use>
FUNCOL_DEVICE auto for_complex(Reduction reduction, const Use& use) {
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kAvg: return for_real<Format>(reduction, use);
    case Reduction::kProduct: return use(Way<Pair<Format>, Reduction::kProduct>{});
    default: return use();
  }
}

// Returns `use(Way<Format, R>{})`, or `use()` where the reduction is not defined for the element.
template <class Use>
FUNCOL_DEVICE auto with_way(Element element, Reduction reduction, const Use& use) {
  switch (element) {
    case Element::kBool: return for_bool(reduction, use);
    case Element::kInt8: return for_integer<std::int8_t>(reduction, use);
    case Element::kInt16: return for_integer<std::int16_t>(reduction, use);
    case Element::kInt32: return for_integer<std::int32_t>(reduction, use);
    case Element::kInt64: return for_integer<std::int64_t>(reduction, use);
    case Element::kUInt8: return for_integer<std::uint8_t>(reduction, use);
    case Element::kUInt16: return for_integer<std::uint16_t>(reduction, use);
    case Element::kUInt32: return for_integer<std::uint32_t>(reduction, use);
    case Element::kUInt64: return for_integer<std::uint64_t>(reduction, use);
    case Element::kFloat16: return for_real<Float16>(reduction, use);
    case Element::kBFloat16: return for_real<BFloat16>(reduction, use);
    case Element::kFloat32: return for_real<Plain<float>>(reduction, use);
    case Element::kFloat64: return for_real<Plain<double>>(reduction, use);
    case Element::kComplex32: return for_complex<Float16>(reduction, use);
    case Element::kComplex64: return for_complex<Plain<float>>(reduction, use);
    case Element::kComplex128: return for_complex<Plain<double>>(reduction, use);
  }
  return use();
}

}  // namespace
}  // namespace funcol
