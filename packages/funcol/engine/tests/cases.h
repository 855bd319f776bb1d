// Collectives with their right results, for the tests of the CPU's engine and of the GPU's.
//
// Threads stand in for ranks, and share nothing but the engine's memory: a barrier or a lock here
// would order their accesses and hide a race. So each works out every rank's input for itself.
// Tensors are allocations of their exact size, so that AddressSanitizer sees a byte too many.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "channel.h"
#include "plan.h"

namespace funcol {
namespace {

using namespace std::chrono_literals;
using Lengths = std::vector<std::size_t>;

void require(bool holds, const std::string& what) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", what.c_str());
  std::_Exit(1);
}

// The words of a plan. Lengths count elements of `width` bytes.
struct Words {
  Words(const Plan& head, const Lengths& sent, const Lengths& received, std::size_t width)
      : words(sizeof head / sizeof(std::uint64_t)) {
    std::memcpy(words.data(), &head, sizeof head);
    for (const Lengths* lengths : {&sent, &received}) {
      words.push_back(0);
      for (const std::size_t length : *lengths) words.push_back(words.back() + length * width);
    }
  }
  const Plan& plan() const { return *reinterpret_cast<const Plan*>(words.data()); }
  std::vector<std::uint64_t> words;
};

std::size_t sum(const Lengths& lengths, std::size_t count) {
  return std::accumulate(lengths.begin(), lengths.begin() + count, std::size_t{0});
}

// A float of 16 bits, zero or normal, by other means than the engine's.
template <int kFractionBits>
struct Half {
  static constexpr int kOne = 1 << kFractionBits, kBias = (1 << (14 - kFractionBits)) - 1;

  Half() = default;
  explicit Half(double number) {
    if (number == 0) return;
    const int exponent = std::ilogb(number);
    const int digits = std::lrint(std::ldexp(std::abs(number), kFractionBits - exponent));
    bits = (number < 0) << 15 | ((exponent + kBias - 1) * kOne + digits);
  }
  operator float() const {
    if (bits == 0) return 0;
    const int exponent = (bits & 0x7fff) / kOne - kBias;
    return std::ldexp((bits >> 15 ? -1.f : 1.f) * (kOne + bits % kOne), exponent - kFractionBits);
  }
  std::uint16_t bits = 0;
};

template <class T>
T combined(T a, T b, Reduction reduction) {
  if (reduction == Reduction::kMin) return std::min(a, b);
  if (reduction == Reduction::kMax) return std::max(a, b);
  // Integers wrap around.
  const std::conditional_t<std::is_integral_v<T>, std::uint64_t, T> x = a, y = b;
  if constexpr (std::is_integral_v<T>) {
    if (reduction == Reduction::kAnd) return static_cast<T>(x & y);
    if (reduction == Reduction::kOr) return static_cast<T>(x | y);
    if (reduction == Reduction::kXor) return static_cast<T>(x ^ y);
  }
  return static_cast<T>(reduction == Reduction::kProduct ? x * y : x + y);
}

class Cases {
 protected:
  Cases(int rank, int size) : rank_(rank), size_(size) {}
  ~Cases() = default;

  virtual Status run(const Plan& plan, const void* source, std::size_t source_bytes, void* target,
                     std::size_t target_bytes) = 0;

  void every_collective(std::size_t length) {
    all_reduce<std::uint32_t>(length, Element::kUInt32, Reduction::kSum);
    broadcast(length, static_cast<int>(length % size_));
    all_to_all(length);
    for (const std::size_t rows : Lengths{1, 3}) {
      gather(rows, length / rows);
      reduce_scatter(rows, length / rows);
    }
  }

  void every_type(std::size_t length) {
    every_reduction<std::int8_t>(length, Element::kInt8);
    every_reduction<std::int16_t>(length, Element::kInt16);
    every_reduction<std::int32_t>(length, Element::kInt32);
    every_reduction<std::int64_t>(length, Element::kInt64);
    every_reduction<std::uint8_t>(length, Element::kUInt8);
    every_reduction<std::uint16_t>(length, Element::kUInt16);
    every_reduction<std::uint32_t>(length, Element::kUInt32);
    every_reduction<std::uint64_t>(length, Element::kUInt64);
    every_reduction<Half<10>>(length, Element::kFloat16);
    every_reduction<Half<7>>(length, Element::kBFloat16);
    every_reduction<float>(length, Element::kFloat32);
    every_reduction<double>(length, Element::kFloat64);
  }

  template <class T>
  void every_reduction(std::size_t length, Element element) {
    for (int index = 0; index <= static_cast<int>(Reduction::kXor); ++index) {
      const auto reduction = static_cast<Reduction>(index);
      if (std::is_integral_v<T> ? reduction != Reduction::kAvg : reduction < Reduction::kAnd) {
        all_reduce<T>(length, element, reduction);
      }
    }
  }

  // Delays from nothing to past the time at which a wait falls asleep.
  void uneven_paces(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      const std::uint32_t dice = value(rank_, 0) >> 8;
      if (dice % 16 == 0) std::this_thread::sleep_for(1us * (dice / 16 % 3000));
      if (round % 3 == 0) all_reduce<std::uint32_t>(round, Element::kUInt32, Reduction::kSum);
      if (round % 3 == 1) broadcast(round, round % size_);
      if (round % 3 == 2) all_to_all(round);
    }
  }

  // Differs by call, so that data left from an earlier step is a wrong value.
  template <class T = std::uint32_t>
  T value(int rank, std::size_t index) const {
    const std::uint64_t mixed = (index + 1 + 7919 * rank + 104729 * calls_) * 0x9e3779b97f4a7c15;
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(mixed >> 32 | mixed << 32);
    } else {
      // From 0.5 to 2, of either sign: every sum rounds, and no product leaves a half's range.
      return static_cast<T>((0.5 + (mixed >> 40) * 0x1.8p-24) * (mixed >> 39 & 1 ? 1 : -1));
    }
  }

  template <class T = std::uint32_t>
  std::vector<T> input(int rank, std::size_t length) const {
    std::vector<T> values(length);
    for (std::size_t index = 0; index < length; ++index) values[index] = value<T>(rank, index);
    return values;
  }

  template <class T = std::uint32_t>
  T reduced(std::size_t index, Reduction reduction) const {
    using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
    Wide total = value<T>(0, index);
    for (int rank = 1; rank < size_; ++rank) {
      total = combined<Wide>(total, value<T>(rank, index), reduction);
    }
    return static_cast<T>(reduction == Reduction::kAvg ? total / size_ : total);
  }

  // Whole, half and empty pieces, dealt differently in each call.
  Lengths uneven(std::size_t length, int shift = 0) const {
    Lengths lengths;
    for (int rank = 0; rank < size_; ++rank) {
      lengths.push_back(length - length * ((calls_ / 2 + rank + shift) % 3) / 2);
    }
    return lengths;
  }

  Lengths only(int rank, std::size_t length) const {
    Lengths lengths(size_);
    lengths[rank] = length;
    return lengths;
  }

  Plan head(Algorithm algorithm, std::size_t rows = 1, Element element = Element::kUInt32,
            Reduction reduction = Reduction::kSum) const {
    return {algorithm, element, reduction, calls_, 0, rows};
  }

  template <class T>
  void check(const char* name, const Plan& plan, const Lengths& sent, const Lengths& received,
             std::size_t length, const std::vector<T>& expected, Status status = Status::kOk) {
    const std::string what = std::string(name) + ", call " + std::to_string(calls_) + " on rank " +
                             std::to_string(rank_) + " of " + std::to_string(size_);
    const Words words(plan, sent, received, sizeof(T));
    std::vector<T> source = input<T>(rank_, length), target(expected.size());
    const std::vector<T> original = source;
    const Status found = run(words.plan(), source.data(), source.size() * sizeof(T), target.data(),
                             target.size() * sizeof(T));
    require(found == status, what + ": wrong status");
    require(target == expected, what + ": wrong values");
    require(source == original, what + ": the input changed");
    ++calls_;
  }

  template <class T>
  void all_reduce(std::size_t length, Element element, Reduction reduction) {
    std::vector<T> expected(length);
    for (std::size_t i = 0; i < length; ++i) expected[i] = reduced<T>(i, reduction);
    check("all-reduce", head(Algorithm::kAllReduce, 1, element, reduction), Lengths(size_),
          only(0, length), length, expected);
  }

  void broadcast(std::size_t length, int source) {
    check("broadcast", head(Algorithm::kGather), Lengths(size_), only(source, length), length,
          input(source, length));
  }

  void gather(std::size_t rows, std::size_t length) {
    const Lengths lengths = uneven(length);
    std::vector<std::uint32_t> expected;
    for (std::size_t row = 0; row < rows; ++row) {
      for (int rank = 0; rank < size_; ++rank) {
        for (std::size_t i = 0; i < lengths[rank]; ++i) {
          expected.push_back(value(rank, row * lengths[rank] + i));
        }
      }
    }
    check("all-gather", head(Algorithm::kGather, rows), Lengths(size_), lengths,
          rows * lengths[rank_], expected);
  }

  void reduce_scatter(std::size_t rows, std::size_t length) {
    const Lengths lengths = uneven(length);
    const std::size_t width = sum(lengths, size_), first = sum(lengths, rank_);
    std::vector<std::uint32_t> expected;
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t i = 0; i < lengths[rank_]; ++i) {
        expected.push_back(reduced(row * width + first + i, Reduction::kSum));
      }
    }
    check("reduce-scatter", head(Algorithm::kReduceScatter, rows), lengths, Lengths(size_),
          rows * width, expected);
  }

  void all_to_all(std::size_t length) {
    Lengths received;
    std::vector<std::uint32_t> expected;
    for (int rank = 0; rank < size_; ++rank) {
      const Lengths theirs = uneven(length, 2 * rank);
      const std::size_t first = sum(theirs, rank_);
      received.push_back(theirs[rank_]);
      for (std::size_t i = 0; i < theirs[rank_]; ++i) expected.push_back(value(rank, first + i));
    }
    const Lengths sent = uneven(length, 2 * rank_);
    check("all-to-all", head(Algorithm::kAllToAll), sent, received, sum(sent, size_), expected);
  }

  const int rank_;
  const int size_;
  std::uint64_t calls_ = 0;
};

}  // namespace
}  // namespace funcol
