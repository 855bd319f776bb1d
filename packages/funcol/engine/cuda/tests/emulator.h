// Runs the kernel's own body on the host, with a thread for each CUDA thread.
//
// Only a block's barrier and the kernel's releases and acquires order the threads, as on a GPU, so
// ThreadSanitizer sees whatever those leave unordered.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "kernel.h"

namespace funcol::cuda {
namespace {

class Barrier {
 public:
  bool wait(int threads, bool vote) {
    std::unique_lock<std::mutex> lock(mutex_);
    const unsigned passage = passages_;
    votes_ |= vote;
    if (++waiting_ == threads) {
      outcome_ = votes_;
      votes_ = false;
      waiting_ = 0;
      ++passages_;
      opened_.notify_all();
    }
    opened_.wait(lock, [&] { return passages_ != passage; });
    return outcome_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  unsigned passages_ = 0;
  int waiting_ = 0;
  bool votes_ = false, outcome_ = false;
};

struct HostThread {
  static constexpr int kSpins = 1;

  int index, count, block_index;
  Barrier& shared;

  int thread() const { return index; }
  int threads() const { return count; }
  int block() const { return block_index; }
  void barrier() const { shared.wait(count, false); }
  bool barrier_or(bool vote) const { return shared.wait(count, vote); }
  void pause() const { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

  std::uint64_t nanoseconds() const {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  std::uint32_t load(const std::uint32_t& word) const {
    return __atomic_load_n(&word, __ATOMIC_RELAXED);
  }
  std::uint32_t acquire(const std::uint32_t& word) const {
    return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
  }
  void store(std::uint32_t& word, std::uint32_t value) const {
    __atomic_store_n(&word, value, __ATOMIC_RELAXED);
  }
  void release(std::uint32_t& word, std::uint32_t value) const {
    __atomic_store_n(&word, value, __ATOMIC_RELEASE);
  }
  std::uint32_t exchange(std::uint32_t& word, std::uint32_t value) const {
    return __atomic_exchange_n(&word, value, __ATOMIC_RELAXED);
  }
};

// Returns when the kernel has ended.
void emulate(const Job& job) {
  const int count = job.geometry.threads;
  std::vector<Barrier> barriers(job.busy_blocks);
  std::vector<std::thread> threads;
  for (int block = 0; block < job.busy_blocks; ++block) {
    for (int index = 0; index < count; ++index) {
      const HostThread machine{index, count, block, barriers[block]};
      threads.emplace_back([&job, machine] { run_thread(job, machine); });
    }
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace funcol::cuda
