// The collectives, as sequences of steps on a channel.
#pragma once

#include <vector>

#include "channel.h"
#include "plan.h"
#include "reduce.h"

namespace funcol {

// For one thread at a time.
class Collectives {
 public:
  Collectives(void* segment, int rank, int size, Cores cores, KernelFinder find_kernel);

  const Channel& channel() const { return channel_; }

  // Whether the plan names an algorithm and, if that reduces, a kernel.
  bool supports(const Plan& plan) const;

  // Nothing is written to `target` until the calls have been compared. So that they always are,
  // a collective takes at least one step, even with no data. Where `source` or `target` is the
  // whole of the other, or this rank's piece of it in one row, they may share that memory.
  // The watcher may set `target` as late as its first `meanwhile`.
  Status run(const Plan& plan, const void* source, void* const& target, Watcher& watcher,
             std::uint64_t stamp = 0);

 private:
  struct Job;

  Status all_reduce_one_shot(const Job& job);
  Status all_reduce_two_shot(const Job& job);
  Status gather(const Job& job);
  Status scatter(const Job& job);
  Status step(const Job& job, std::size_t longest = 0);
  void reduce_inboxes(const Job& job, std::size_t offset, const std::byte* own, std::byte* target,
                      std::size_t bytes);
  std::size_t lane_bytes() const;

  Channel channel_;
  const KernelFinder find_kernel_;
  std::vector<const void*> parts_;
  std::vector<std::byte> own_lane_;  // What this rank sends itself, where that needs packing.
};

}  // namespace funcol
