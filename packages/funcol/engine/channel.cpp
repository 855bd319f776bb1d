#include "channel.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

namespace funcol {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kPage = 4096;

// A chunk, the peer's copy of it and the result then fit the second-level cache together.
constexpr std::size_t kBufferBytes = 256 * 1024;

// A wait spins, then offers its core to others, then sleeps. Waking costs tens of microseconds,
// which is too much for ranks that are only a little uneven.
struct Pace {
  std::chrono::microseconds spin_until, yield_until;
};

constexpr Pace pace_for(Cores cores) {
  if (cores == Cores::kOwn) return {50us, 2ms};
  if (cores == Cores::kShared) return {0us, 200us};
  return {20us, 0us};  // About the processor time that sleeping and waking would take.
}

constexpr auto kWatchEvery = 50ms;
constexpr auto kMoveAtMostEvery = 10ms;
constexpr int kSpinsBetweenClockReads = 32;

thread_local bool is_in_background = false;

void relax() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ __volatile__("yield");
#endif
}

// Not the private operations: the word is shared between processes.
void futex(std::atomic<std::uint32_t>& word, int operation, std::uint32_t value,
           const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

}  // namespace

void wait_in_background() { is_in_background = true; }

std::size_t Channel::flag_bytes(int size) {
  return (2 * size * sizeof(Flag) + kPage - 1) / kPage * kPage;
}

// Some collectives divide a buffer into a lane for each rank.
std::size_t Channel::capacity_for(int size) { return std::max(kBufferBytes, size * kPage); }

std::size_t Channel::segment_bytes(int size) {
  return flag_bytes(size) + (size == 2 ? 2 : 2 * size) * capacity_for(size);
}

Channel::Channel(void* segment, int rank, int size, Cores cores)
    : rank_(rank),
      size_(size),
      cores_(cores),
      capacity_(capacity_for(size)),
      flags_(static_cast<Flag*>(segment)),
      buffers_(static_cast<std::byte*>(segment) + flag_bytes(size)) {}

Status Channel::step(const Description& own, Watcher& watcher) {
  ++step_;
  Flag& mine = flag(rank_);
  mine.description = own;
  mine.core.store(sched_getcpu(), std::memory_order_relaxed);
  // Release would do for the data. Sequential consistency, here and in `sleep_on`, also ensures
  // that either this rank sees a sleeper or the sleeper sees the new step.
  mine.step.store(step_, std::memory_order_seq_cst);
  if (mine.sleepers.load(std::memory_order_seq_cst) != 0) {
    futex(mine.step, FUTEX_WAKE, INT_MAX, nullptr);
  }
  if (!watcher.meanwhile() || !wait_for_peers(watcher)) return Status::kAbandoned;

  constexpr std::uint64_t kLeeway = 0x0040004000400040, kFar = 0xff80ff80ff80ff80;
  const std::uint64_t first = flag(0).description.stamp;
  bool same = true, near = true;
  std::uint64_t balance = 0;
  longest_ = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const Description& theirs = flag(rank).description;
    same &= theirs.digest == own.digest;
    near &= ((theirs.stamp - first + kLeeway) & kFar) == 0;
    balance += theirs.balance;
    longest_ = std::max<std::size_t>(longest_, theirs.longest);
  }
  if (!same || balance != 0) return Status::kMismatch;
  return near ? Status::kOk : Status::kStampsDiffer;
}

std::vector<int> Channel::late() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (!arrived(rank)) ranks.push_back(rank);
  }
  return ranks;
}

// Linux draws threads that wake each other onto one core, and can leave them taking turns there
// for seconds beside an idle one. Narrowing the affinity for a moment moves this thread at once.
void Channel::move_to_free_core() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t vacant = allowed;
  for (int rank = 0; rank < size_; ++rank) CPU_CLR(core_of(rank), &vacant);
  if (CPU_COUNT(&vacant) == 0 || sched_setaffinity(0, sizeof vacant, &vacant) != 0) return;
  sched_setaffinity(0, sizeof allowed, &allowed);
  for (int slot = 0; slot < 2; ++slot) {
    flags_[2 * rank_ + slot].core.store(sched_getcpu(), std::memory_order_relaxed);
  }
}

bool Channel::wait_for_peers(Watcher& watcher) {
  int awaited = 0;
  const auto all_arrived = [&] {
    while (awaited < size_ && arrived(awaited)) ++awaited;
    return awaited == size_;
  };
  if (all_arrived()) return true;

  const auto start = Clock::now();
  const auto waited = [start] { return Clock::now() - start; };
  const auto shares_core = [&] {
    return core_of(rank_) >= 0 && core_of(awaited) == core_of(rank_);
  };
  const Cores cores = is_in_background ? Cores::kRationed : cores_;
  const Pace pace = pace_for(cores);
  // Only one of the two moves, or they would meet again.
  if (cores == Cores::kOwn && awaited < rank_ && shares_core() && start >= next_move_) {
    next_move_ = start + kMoveAtMostEvery;
    move_to_free_core();
  }
  while (!shares_core() && waited() < pace.spin_until) {
    for (int spin = 0; spin < kSpinsBetweenClockReads; ++spin) {
      relax();
      if (all_arrived()) return true;
    }
  }
  watcher.before_long_wait();
  while (waited() < pace.yield_until) {
    sched_yield();
    if (all_arrived()) return true;
  }
  while (true) {
    const int slept_on = awaited;
    sleep_on(slept_on);
    if (all_arrived()) return true;
    // With no progress, the sleep ended by its timeout or by a signal.
    if (awaited == slept_on &&
        !watcher.keep_waiting(std::chrono::duration<double>(waited()).count())) {
      return false;
    }
  }
}

void Channel::sleep_on(int rank) {
  constexpr timespec timeout{0, std::chrono::nanoseconds(kWatchEvery).count()};
  Flag& theirs = flag(rank);
  theirs.sleepers.fetch_add(1, std::memory_order_seq_cst);
  const std::uint32_t seen = theirs.step.load(std::memory_order_seq_cst);
  if (seen != step_) futex(theirs.step, FUTEX_WAIT, seen, &timeout);
  theirs.sleepers.fetch_sub(1, std::memory_order_relaxed);
}

}  // namespace funcol
