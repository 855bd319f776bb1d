// The widest vectors of the instruction set that this is compiled for.

#pragma once

#include "operands.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace kernels {
namespace {

#if defined(__AVX512F__)
constexpr Word kLanes = 16;
#elif defined(__AVX2__)
constexpr Word kLanes = 8;
#else
constexpr Word kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));

template <class Vector = Floats>
Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// The compiler is told to fuse nothing by itself, so that maps round as PyTorch does.
Floats multiply_add(Floats one, Floats other, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(one, other, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(one, other, sum);
#else
  return one * other + sum;
#endif
}

float sum_of(Floats vector) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4], sum = {};
  std::memcpy(parts, &vector, sizeof vector);
  for (const Four& part : parts) sum += part;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

float sum_of(const float* values, Word count) {
  Floats sums = {};
  Word at = 0;
  for (; at + kLanes <= count; at += kLanes) sums += load(values + at);
  float sum = sum_of(sums);
  for (; at < count; ++at) sum += values[at];
  return sum;
}

// It passes over NaN.
float largest_of(const float* values, Word count, float largest) {
  Floats lanes = Floats{} + largest;
  Word at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    const Floats next = load(values + at);
    lanes = next > lanes ? next : lanes;
  }
  for (Word i = 0; i < kLanes; ++i) largest = lanes[i] > largest ? lanes[i] : largest;
  for (; at < count; ++at) largest = values[at] > largest ? values[at] : largest;
  return largest;
}

// Two vectors of consecutive elements. Those of bfloat16 are the even and the odd ones, which
// takes one instruction each and no shuffle.
struct Pair {
  Floats first, second;
};
constexpr Word kPair = 2 * kLanes;

Pair pair_at(const float* from) { return {load(from), load(from + kLanes)}; }

Pair pair_at(const BFloat16* from) {
  const Bits bits = load<Bits>(from);
  return {bits_as<Floats>(bits << 16), bits_as<Floats>(bits & 0xFFFF0000)};
}

// Of fewer elements, with zeros after them.
template <class T>
Pair pair_at(const T* from, Word count) {
  T padded[kPair] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return pair_at(padded);
}

// Where an element of a row is, once its pairs are stored side by side.
template <class T>
Word place_in_pairs(Word at) {
  const Word within = at % kPair;
  return sizeof(T) == 4 ? at : at - within + within % 2 * kLanes + within / 2;
}

}  // namespace
}  // namespace kernels
