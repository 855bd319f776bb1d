// Runs the protocol with threads for ranks, which is what lets ThreadSanitizer see it.

#include <memory>
#include <thread>

#include "cases.h"
#include "collectives.h"

namespace funcol {
namespace {

struct CountingWatcher final : Watcher {
  bool keep_waiting(double) override { return ++asked < limit; }
  int asked = 0;
  int limit = 1200;  // A minute of sleep, after which a hang is a failure.
};

// Names the target at the last moment, as the binding does for a small result.
struct LateTarget final : Watcher {
  explicit LateTarget(void* address) : address(address) {}
  bool keep_waiting(double seconds) override { return seconds < 60; }
  bool meanwhile() override {
    target = address;
    return true;
  }
  void* const address;
  void* target = nullptr;
};

class Rank final : Cases {
 public:
  Rank(void* segment, int rank, int size, Cores cores)
      : Cases(rank, size), engine_(segment, rank, size, cores, portable_kernel) {}

  void run_all() {
    // Lengths around a cache line, the one-shot limit, a lane and a buffer, and several buffers.
    const std::size_t buffer = engine_.channel().capacity() / sizeof(std::uint32_t);
    for (const std::size_t length : Lengths{0, 1, 15, 17, 8192, 8193, buffer / size_ + 1, buffer,
                                            buffer + 1, 2 * buffer + 77}) {
      every_collective(length);
    }
    for (const std::size_t length : Lengths{3, 40001}) {
      all_reduce<std::uint8_t>(length, Element::kUInt8, Reduction::kXor);
      all_reduce<std::uint16_t>(length, Element::kUInt16, Reduction::kProduct);
      all_reduce<std::int64_t>(length, Element::kInt64, Reduction::kMax);
      all_reduce<float>(length, Element::kFloat32, Reduction::kSum);
      all_reduce<double>(length, Element::kFloat64, Reduction::kAvg);
    }
    every_type(37);
    every_kernel();
    uneven_paces(300);
    mismatches();
    flights();
    sleeping_wait();
    abandoned_wait();
  }

 private:
  Status run(const Plan& plan, const void* source, std::size_t, void* target,
             std::size_t) override {
    require(engine_.supports(plan), "a plan is not supported");
    watcher_.asked = 0;
    return engine_.run(plan, source, target, watcher_);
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

  // As a group's queue runs them: in another thread, into memory that the input is a part of.
  void flights() {
    const std::size_t buffer = engine_.channel().capacity() / sizeof(std::uint32_t);
    for (const std::size_t length : Lengths{0, 17, buffer + 77}) {
      for (const Algorithm algorithm :
           {Algorithm::kAllReduce, Algorithm::kGather, Algorithm::kReduceScatter}) {
        fly(algorithm, length);
        all_reduce<std::uint32_t>(9, Element::kUInt32, Reduction::kSum);
      }
    }
  }

  void fly(Algorithm algorithm, std::size_t length) {
    const bool gathers = algorithm == Algorithm::kGather;
    const bool scatters = algorithm == Algorithm::kReduceScatter;
    std::vector<std::uint32_t> whole = input(rank_, size_ * length), expected = whole;
    for (std::size_t i = 0; i < whole.size(); ++i) {
      const int owner = static_cast<int>(i / length);
      if (gathers) expected[i] = value(owner, i);
      if (!gathers && (!scatters || owner == rank_)) expected[i] = reduced(i, Reduction::kSum);
    }
    const Lengths parts(size_, length), none(size_), all = only(0, whole.size());
    const Words words(head(algorithm), scatters ? parts : none,
                      gathers ? parts : scatters ? none : all, sizeof(std::uint32_t));
    std::uint32_t* const own = whole.data() + rank_ * length;
    LateTarget watcher(scatters ? own : whole.data());
    Status status = Status::kAbandoned;
    std::thread background([&] {
      wait_in_background();
      status = engine_.run(words.plan(), gathers ? own : whole.data(), watcher.target, watcher);
    });
    background.join();
    require(status == Status::kOk && whole == expected, "a flight in place");
    ++calls_;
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
};

void run_group(int size, Cores cores) {
  const std::size_t bytes = Channel::segment_bytes(size);
  const std::unique_ptr<void, void (*)(void*)> segment(std::aligned_alloc(4096, bytes), std::free);
  require(segment != nullptr, "no memory for the segment");
  std::memset(segment.get(), 0, bytes);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] { Rank(segment.get(), rank, size, cores).run_all(); });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%d ranks, way of waiting %d: passed\n", size, static_cast<int>(cores));
}

}  // namespace
}  // namespace funcol

int main() {
  using funcol::Cores;
  funcol::run_group(2, Cores::kOwn);
  funcol::run_group(2, Cores::kShared);
  funcol::run_group(3, Cores::kOwn);
  funcol::run_group(3, Cores::kRationed);
  funcol::run_group(5, Cores::kShared);
}
