// Runs the protocol with threads for ranks, which is what lets ThreadSanitizer see it.
//
// The threads share nothing but the segment: a barrier or a lock here would order their accesses
// and hide a race. So each works out every rank's input for itself. Tensors are allocations of
// their exact size, so that AddressSanitizer sees a single byte too many.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "collectives.h"

namespace funcol {
namespace {

using namespace std::chrono_literals;
using Lengths = std::vector<std::size_t>;

void require(bool holds, const std::string& what) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", what.c_str());
  std::_Exit(1);
}

struct CountingWatcher final : Watcher {
  bool keep_waiting(double) override { return ++asked < limit; }
  int asked = 0;
  int limit = 1200;  // A minute of sleep, after which a hang is a failure.
};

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

class Rank {
 public:
  Rank(void* segment, int rank, int size, bool crowded)
      : engine_(segment, rank, size, crowded, portable_kernel), rank_(rank), size_(size) {}

  void run_all() {
    // Lengths around a cache line, the one-shot limit, a lane and a buffer, and several buffers.
    const std::size_t buffer = engine_.channel().capacity() / sizeof(std::uint32_t);
    for (const std::size_t length : Lengths{0, 1, 15, 17, 8192, 8193, buffer / size_ + 1, buffer,
                                            buffer + 1, 2 * buffer + 77}) {
      all_reduce<std::uint32_t>(length, Element::kUInt32, Reduction::kSum);
      broadcast(length, static_cast<int>(length % size_));
      all_to_all(length);
      for (const std::size_t rows : Lengths{1, 3}) {
        gather(rows, length / rows);
        reduce_scatter(rows, length / rows);
      }
    }
    for (const std::size_t length : Lengths{3, 40001}) {
      all_reduce<std::uint8_t>(length, Element::kUInt8, Reduction::kXor);
      all_reduce<std::uint16_t>(length, Element::kUInt16, Reduction::kProduct);
      all_reduce<std::int64_t>(length, Element::kInt64, Reduction::kMax);
      all_reduce<float>(length, Element::kFloat32, Reduction::kSum);
      all_reduce<double>(length, Element::kFloat64, Reduction::kAvg);
    }
    every_kernel();
    uneven_paces();
    mismatches();
    sleeping_wait();
    abandoned_wait();
  }

 private:
  // Differs by call, so that data left from an earlier step is a wrong value.
  template <class T = std::uint32_t>
  T value(int rank, std::size_t index) const {
    const std::uint64_t mixed = (index + 1 + 7919 * rank + 104729 * calls_) * 0x9e3779b97f4a7c15;
    return static_cast<T>(static_cast<std::int32_t>(mixed >> 32));
  }

  template <class T = std::uint32_t>
  std::vector<T> input(int rank, std::size_t length) const {
    std::vector<T> values(length);
    for (std::size_t index = 0; index < length; ++index) values[index] = value<T>(rank, index);
    return values;
  }

  template <class T = std::uint32_t>
  T reduced(std::size_t index, Reduction reduction) const {
    T total = value<T>(0, index);
    for (int rank = 1; rank < size_; ++rank) {
      const T next = value<T>(rank, index);
      if (reduction == Reduction::kSum || reduction == Reduction::kAvg) total += next;
      if (reduction == Reduction::kMax) total = std::max(total, next);
      if constexpr (std::is_unsigned_v<T>) {
        if (reduction == Reduction::kProduct) total = static_cast<T>(std::uint64_t{total} * next);
        if (reduction == Reduction::kXor) total ^= next;
      }
    }
    return reduction == Reduction::kAvg ? total / size_ : total;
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
    require(engine_.supports(words.plan()), what + ": not supported");
    watcher_.asked = 0;
    require(engine_.run(words.plan(), source.data(), target.data(), watcher_) == status,
            what + ": wrong status");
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

  // Arbitrary bits go through every kernel, and must give what it gives for the whole inputs.
  // The Python tests compare the kernels themselves with PyTorch's arithmetic.
  void every_kernel() {
    constexpr std::size_t kBytes = 4096 + 48;
    for (int element = 0; element <= static_cast<int>(Element::kComplex128); ++element) {
      for (int reduction = 0; reduction <= static_cast<int>(Reduction::kXor); ++reduction) {
        const Plan plan = head(Algorithm::kAllReduce, 1, static_cast<Element>(element),
                               static_cast<Reduction>(reduction));
        const Kernel kernel = portable_kernel(plan.element, plan.reduction);
        if (kernel == nullptr) continue;
        std::vector<std::vector<std::uint8_t>> inputs;
        std::vector<const void*> parts;
        for (int rank = 0; rank < size_; ++rank) {
          parts.push_back(inputs.emplace_back(input<std::uint8_t>(rank, kBytes)).data());
        }
        std::vector<std::uint8_t> expected(kBytes);
        kernel(expected.data(), parts.data(), size_, kBytes);
        check("kernel", plan, Lengths(size_), only(0, kBytes), kBytes, expected);
      }
    }
  }

  // Delays from nothing to past the time at which a wait falls asleep.
  void uneven_paces() {
    for (int round = 0; round < 300; ++round) {
      const std::uint32_t dice = value(rank_, 0) >> 8;
      if (dice % 16 == 0) std::this_thread::sleep_for(1us * (dice / 16 % 3000));
      if (round % 3 == 0) all_reduce<std::uint32_t>(round, Element::kUInt32, Reduction::kSum);
      if (round % 3 == 1) broadcast(round, round % size_);
      if (round % 3 == 2) all_to_all(round);
    }
  }

  // Every rank hears of it, no target is written, and the next call works.
  void mismatches() {
    for (int odd = 0; odd < size_; ++odd) {
      for (const bool by_digest : {true, false}) {
        const bool is_odd = rank_ == odd;
        const std::size_t length = is_odd ? 100000 : 5;
        Plan plan = head(is_odd && by_digest ? Algorithm::kGather : Algorithm::kAllReduce);
        (by_digest ? plan.digest : plan.balance) += is_odd;
        check("mismatch", plan, Lengths(size_), only(rank_, length), length,
              std::vector<std::uint32_t>(length), Status::kMismatch);
        all_reduce<std::uint32_t>(9, Element::kUInt32, Reduction::kSum);
      }
    }
  }

  void sleeping_wait() {
    // On a busy machine the others may be as late as the sleeper, so try until one has waited.
    for (auto delay = 120ms;; delay *= 2) {
      if (rank_ == size_ - 1) std::this_thread::sleep_for(delay);
      gather(1, 33);
      const std::uint32_t asked = watcher_.asked;
      std::uint32_t total = 0;
      const Words words(head(Algorithm::kAllReduce), Lengths(size_), only(0, 1), sizeof total);
      require(engine_.run(words.plan(), &asked, &total, watcher_) == Status::kOk, "after a sleep");
      if (total != 0) return;
      require(delay < 5s, "a long wait never asked its watcher");
    }
  }

  void abandoned_wait() {
    if (rank_ == 0) return;
    watcher_.limit = 2;
    check("abandoned", head(Algorithm::kAllReduce), Lengths(size_), only(0, 4), 4,
          std::vector<std::uint32_t>(4), Status::kAbandoned);
    const std::vector<int> late = engine_.channel().late();
    require(!late.empty() && late[0] == 0, "the absent rank is not named as late");
  }

  Collectives engine_;
  CountingWatcher watcher_;
  const int rank_;
  const int size_;
  std::uint64_t calls_ = 0;
};

void run_group(int size, bool crowded) {
  const std::size_t bytes = Channel::segment_bytes(size);
  const std::unique_ptr<void, void (*)(void*)> segment(std::aligned_alloc(4096, bytes), std::free);
  require(segment != nullptr, "no memory for the segment");
  std::memset(segment.get(), 0, bytes);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] { Rank(segment.get(), rank, size, crowded).run_all(); });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%d ranks, %s: passed\n", size, crowded ? "crowded" : "spinning");
}

}  // namespace
}  // namespace funcol

int main() {
  funcol::run_group(2, false);
  funcol::run_group(2, true);
  funcol::run_group(3, false);
  funcol::run_group(5, true);
}
