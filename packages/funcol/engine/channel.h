// The protocol by which the ranks of a group advance in step through shared memory.
//
// Each rank owns two slots, a flag and a buffer each, and uses them in turn. In a step it fills its
// buffer, raises its flag to the step's number, waits for every peer's flag, and reads their
// buffers. No closing barrier is needed: a rank fills the same buffer again two steps later, and by
// then every peer has raised the flag of the step between, which it does only after reading.
//
// Two ranks trade buffers instead: each fills the one that it has just read. Those lines are in its
// own cache by then, which halves the traffic between the cores. So a rank must have finished with
// the inboxes before it touches the outbox, and may never read its own inbox if there are two.
//
// Nothing here knows of Python, processes or files, so threads can stand in for ranks.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace funcol {

enum class Status {
  kOk,
  kMismatch,      // Every rank gets this at the same step, so the channel stays usable.
  kStampsDiffer,  // So does this, where the calls themselves fit together.
  kAbandoned,     // The watcher ended a wait. The ranks are out of step for good.
};

// What the ranks have of the processors, which decides how they wait.
enum class Cores {
  kOwn,       // A core each, so waiting busily costs nothing.
  kShared,    // Fewer cores than ranks. Spinning only keeps the awaited peer from running.
  kRationed,  // A quota of processor time. A busy wait uses it up, and then all ranks are stopped.
};

// Says that this thread runs beside its rank's computation. It then has no core of its own, and
// waits as under a quota.
void wait_in_background();

// Decides whether a wait goes on. It is asked about 20 times a second, and after a signal.
class Watcher {
 public:
  virtual bool keep_waiting(double waited_seconds) = 0;
  // Called in each step once this rank's part is on its way, which takes time that other work can
  // fill. False abandons the collective.
  virtual bool meanwhile() { return true; }
  // Called before a wait gives up its core.
  virtual void before_long_wait() {}

 protected:
  ~Watcher() = default;
};

// What a rank says about its call, in the cache line of its flag, so that checking costs nothing.
struct Description {
  std::uint64_t digest;
  std::uint64_t balance;
  std::uint64_t longest;  // The most bytes that it has for any one peer.
  std::uint64_t stamp;    // See `stamps_agree` in `_check.py`.
};

class Channel {
 public:
  static constexpr std::size_t kCacheLine = 64;

  static std::size_t segment_bytes(int size);

  // `segment` is zeroed, page-aligned and shared by all ranks.
  Channel(void* segment, int rank, int size, Cores cores);

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::size_t capacity() const { return capacity_; }

  // This rank's buffer for the coming step, and any rank's buffer of the step just taken.
  std::byte* outbox() const { return buffer(rank_, step_ + 1); }
  const std::byte* inbox(int rank) const { return buffer(rank, step_); }

  // Publishes the outbox and waits for all peers to publish theirs. Then compares the calls.
  Status step(const Description& own, Watcher& watcher);

  // The greatest `longest` that any rank gave in the step just taken.
  std::size_t longest() const { return longest_; }

  // The ranks that have not reached this rank's step.
  std::vector<int> late() const;

 private:
  using Clock = std::chrono::steady_clock;

  // Two lines, because CPUs prefetch lines in pairs.
  struct alignas(2 * kCacheLine) Flag {
    std::atomic<std::uint32_t> step;      // Also the futex word. It may wrap around.
    std::atomic<std::uint32_t> sleepers;  // Spares the owner a system call when there are none.
    std::atomic<int> core;                // Where the owner last ran. Only a hint.
    Description description;
  };
  static_assert(std::atomic<std::uint32_t>::is_always_lock_free);

  static std::size_t flag_bytes(int size);
  static std::size_t capacity_for(int size);

  Flag& flag(int rank) const { return flags_[2 * rank + step_ % 2]; }
  std::byte* buffer(int rank, std::uint32_t step) const {
    return buffers_ + (size_ == 2 ? (rank + step) % 2 : 2 * rank + step % 2) * capacity_;
  }
  bool arrived(int rank) const { return flag(rank).step.load(std::memory_order_acquire) == step_; }
  int core_of(int rank) const { return flag(rank).core.load(std::memory_order_relaxed); }
  void move_to_free_core();
  bool wait_for_peers(Watcher& watcher);
  void sleep_on(int rank);

  const int rank_;
  const int size_;
  const Cores cores_;
  const std::size_t capacity_;
  Flag* const flags_;
  std::byte* const buffers_;
  std::uint32_t step_ = 0;
  std::size_t longest_ = 0;
  Clock::time_point next_move_{};
};

}  // namespace funcol
