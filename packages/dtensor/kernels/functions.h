// Elementary functions with no branch or call, so that loops over them become vector code.

#pragma once

#include "operands.h"

namespace kernels {
namespace {

// x = power * ln 2 + r, and `rest` is exp(r) - 1.
struct Exponent {
  std::int32_t power;
  float rest;
};

inline Exponent exponent_of(float x) {
  constexpr float kRounder = 1.5f * (1 << 23);
  const float shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  // The first part of ln 2 has so few bits that its product is exact.
  const float r = x - power * 0.693145751953125f - power * 1.42860682e-6f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const auto whole = bits_as<std::uint32_t>(shifted) - bits_as<std::uint32_t>(kRounder);
  return {static_cast<std::int32_t>(whole), r + r * r * (0.5f + r * (1.f / 6 + r * tail))};
}

inline float two_to(std::int32_t power) {
  return bits_as<float>((static_cast<std::uint32_t>(power) + 127) << 23);
}

inline float exp_of(float x) {
  // Masked scores come here, and arithmetic that underflows is slow.
  const bool is_zero = x < -104.f;
  const Exponent e = exponent_of(is_zero ? 0.f : x > 89.f ? 89.f : x);
  const float value = (1.f + e.rest) * two_to(e.power >> 1) * two_to(e.power - (e.power >> 1));
  return is_zero ? 0.f : value;
}

inline float tanh_of(float x) {
  const float size = __builtin_fabsf(x);
  const Exponent e = exponent_of(size > 10.f ? 20.f : 2.f * size);
  const float scale = two_to(e.power), less_one = scale * e.rest + (scale - 1.f);
  return __builtin_copysignf(less_one / (less_one + 2.f), x);
}

// Formula 7.1.26 of Abramowitz and Stegun. Its error of 1.5e-7 is absolute, which serves GELU.
inline float erf_of(float x) {
  const float t = 1.f / (1.f + 0.3275911f * __builtin_fabsf(x));
  const float tail = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const float series = t * (0.254829592f + t * (-0.284496736f + t * tail));
  return __builtin_copysignf(1.f - series * exp_of(-x * x), x);
}

}  // namespace
}  // namespace kernels
