// Runs the CUDA kernel's body on the host, against plain arithmetic and through every fault.

#include <functional>
#include <memory>

#include "emulator.h"
#include "tests/cases.h"

namespace funcol::cuda {
namespace {

// Tiny, so that short tensors reach every path, and larger groups outnumber a block's threads.
constexpr Geometry kGeometry{2, 3, 32, 256, 160};
constexpr std::uint64_t kMinute = 60'000'000'000;

// A copy that ends with its allocation, and begins `shift` bytes past an aligned address.
class Shifted {
 public:
  Shifted(const void* data, std::size_t bytes, std::size_t shift)
      : memory_(new char[shift + bytes]), data_(bytes ? memory_.get() + shift : nullptr) {
    std::copy_n(static_cast<const char*>(data), bytes, data_);
  }
  char* data() const { return data_; }

 private:
  const std::unique_ptr<char[]> memory_;
  char* const data_;
};

class Rank final : Cases {
 public:
  Rank(const std::vector<Header*>& headers, int rank) : Cases(rank, headers.size()) {
    caller_ = {rank_, size_, {}, &mailbox_, kMinute, 0, "a call"};
    std::copy(headers.begin(), headers.end(), caller_.headers);
  }

  void values() {
    // Around a vector, a tile, the one-shot limit and a round, and several rounds of two shots.
    for (const std::size_t length : Lengths{0, 1, 3, 4, 9, 24, 40, 41, 128, 129, 2111}) {
      every_collective(length);
    }
    every_type(13);
    every_type(331);
    uneven_paces(60);
  }

  // The odd rank launches more blocks than the others, or fewer. No later call runs.
  void mismatch(bool by_digest) {
    const bool is_odd = rank_ == size_ - 1;
    gather(1, 50);
    Plan plan = head(Algorithm::kAllReduce);
    (by_digest ? plan.digest : plan.balance) += is_odd;
    expect_fault(plan, is_odd == by_digest ? 700 : 5, kMismatch, 0);
    expect_fault(head(Algorithm::kAllReduce), 9, kMismatch, 0);
    require(mailbox_.number == 1 && mailbox_.text == std::string("a call"), "the wrong call");
  }

  void absent_peer(Fault fault) {
    gather(1, 50);
    if (rank_ == 0) return;
    if (fault == kTimeout) caller_.timeout_ns = 200'000'000;
    if (fault == kPeerLost) mailbox_.gone = 1;
    expect_fault(head(Algorithm::kAllReduce), 700, fault, 1);
  }

  void overlap() {
    caller_.headers[rank_]->busy[0] = 1;
    expect_fault(head(Algorithm::kAllReduce), 5, kOverlap, 0);
  }

 private:
  Status run(const Plan& plan, const void* source, std::size_t source_bytes, void* target,
             std::size_t target_bytes) override {
    require(supports(plan), "a plan is not supported");
    constexpr std::size_t kShifts[] = {0, 0, 8, 0, 4, 0, 0, 2, 0, 1, 0, 7, 0};
    const Shifted from(source, source_bytes, kShifts[(calls_ + rank_) % 13]);
    const Shifted into(target, target_bytes, kShifts[(calls_ / 2 + 3 * rank_) % 13]);
    caller_.number = calls_;
    emulate(make_job(caller_, kGeometry, plan, from.data(), into.data()));
    require(std::equal(from.data(), from.data() + source_bytes, static_cast<const char*>(source)),
            "the input changed");
    std::copy_n(into.data(), target_bytes, static_cast<char*>(target));
    return mailbox_.fault == kNoFault ? Status::kOk : Status::kAbandoned;
  }

  void expect_fault(const Plan& plan, std::size_t length, Fault fault, std::uint32_t blamed) {
    check("fault", plan, Lengths(size_), only(0, length), length,
          std::vector<std::uint32_t>(length, ~0u), Status::kAbandoned);
    require(mailbox_.fault == fault, "the wrong fault");
    // On a busy machine, a timeout can find others late as well.
    require((fault == kTimeout ? mailbox_.blamed & blamed : mailbox_.blamed) == blamed,
            "the wrong peer is blamed");
  }

  Mailbox mailbox_{};
  Caller caller_;
};

void run_group(int size, const std::function<void(Rank&)>& work) {
  const std::size_t bytes = memory_bytes(kGeometry, size);
  std::vector<Header*> headers;
  for (int rank = 0; rank < size; ++rank) {
    void* memory = std::aligned_alloc(alignof(Header), bytes);
    require(memory != nullptr, "no memory");
    headers.push_back(static_cast<Header*>(std::memset(memory, 0, bytes)));
  }
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      Rank own(headers, rank);
      work(own);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (Header* header : headers) std::free(header);
}

void run_all() {
  for (const int size : {2, 3, 4, 8}) {
    run_group(size, [](Rank& rank) { rank.values(); });
    run_group(size, [](Rank& rank) { rank.mismatch(true); });
    run_group(size, [](Rank& rank) { rank.mismatch(false); });
    run_group(size, [](Rank& rank) { rank.absent_peer(kTimeout); });
    run_group(size, [](Rank& rank) { rank.absent_peer(kPeerLost); });
    run_group(size, [](Rank& rank) { rank.overlap(); });
    std::printf("CUDA kernel on the host, %d ranks: passed\n", size);
  }
}

}  // namespace
}  // namespace funcol::cuda

int main() { funcol::cuda::run_all(); }
