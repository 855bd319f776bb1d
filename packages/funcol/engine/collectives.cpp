#include "collectives.h"

#include <algorithm>
#include <cstring>

namespace funcol {
namespace {

// Up to here a second step costs more than reading every peer's whole message. Between two ranks
// that holds at any size.
constexpr std::size_t kOneShotBytes = 32 * 1024;

// The part of `total` bytes that lies in the window of `window` bytes at `start`.
std::size_t clip(std::size_t total, std::size_t start, std::size_t window) {
  return start < total ? std::min(total - start, window) : 0;
}

// Calls `visit(offset in the tensor, offset in the range, length)` for each unbroken run of the
// `bytes` bytes of a rank's piece that begin at `start`.
template <class Visit>
void for_each_run(const Split& split, int rank, std::size_t start, std::size_t bytes, Visit visit) {
  if (bytes == 0) return;
  const std::size_t run = split.run_bytes(rank);
  std::size_t row = start / run;
  std::size_t column = start % run;
  for (std::size_t done = 0; done < bytes; ++row, column = 0) {
    const std::size_t length = std::min(run - column, bytes - done);
    visit(row * split.row_bytes() + split.bounds[rank] + column, done, length);
    done += length;
  }
}

void pack(std::byte* packed, const std::byte* tensor, const Split& split, int rank,
          std::size_t start, std::size_t bytes) {
  for_each_run(split, rank, start, bytes, [=](std::size_t at, std::size_t done, std::size_t n) {
    std::memcpy(packed + done, tensor + at, n);
  });
}

void unpack(std::byte* tensor, const std::byte* packed, const Split& split, int rank,
            std::size_t start, std::size_t bytes) {
  for_each_run(split, rank, start, bytes, [=](std::size_t at, std::size_t done, std::size_t n) {
    if (tensor + at != packed + done) std::memcpy(tensor + at, packed + done, n);
  });
}

// An empty tensor's address is null, which `memcpy` does not take even for no bytes.
void copy(std::byte* target, const std::byte* source, std::size_t bytes) {
  if (bytes != 0) std::memcpy(target, source, bytes);
}

}  // namespace

struct Collectives::Job {
  const Plan& plan;
  const std::byte* source;
  void* const& late_target;
  Watcher& watcher;
  Split sent;
  Split received;
  Kernel kernel;
  std::uint64_t stamp;

  std::byte* target() const { return static_cast<std::byte*>(late_target); }
};

Collectives::Collectives(void* segment, int rank, int size, Cores cores, KernelFinder find_kernel)
    : channel_(segment, rank, size, cores),
      find_kernel_(find_kernel),
      parts_(size),
      own_lane_(lane_bytes()) {}

bool Collectives::supports(const Plan& plan) const {
  switch (plan.algorithm) {
    case Algorithm::kAllReduce:
    case Algorithm::kReduceScatter: return find_kernel_(plan.element, plan.reduction) != nullptr;
    case Algorithm::kAllToAll: return plan.rows == 1;
    case Algorithm::kGather: return true;
  }
  return false;
}

Status Collectives::run(const Plan& plan, const void* source, void* const& target,
                        Watcher& watcher, std::uint64_t stamp) {
  const int size = channel_.size();
  const Job job{plan,
                static_cast<const std::byte*>(source),
                target,
                watcher,
                plan.source(size),
                plan.target(size),
                find_kernel_(plan.element, plan.reduction),
                stamp};
  if (plan.algorithm == Algorithm::kGather) return gather(job);
  if (plan.algorithm != Algorithm::kAllReduce) return scatter(job);
  const bool one_shot = size == 2 || job.received.row_bytes() <= kOneShotBytes;
  return one_shot ? all_reduce_one_shot(job) : all_reduce_two_shot(job);
}

// Every rank reduces everything. They get the same bits because they use the same order.
Status Collectives::all_reduce_one_shot(const Job& job) {
  const std::size_t total = job.received.row_bytes();
  std::size_t start = 0;
  do {
    const std::size_t bytes = clip(total, start, channel_.capacity());
    copy(channel_.outbox(), job.source + start, bytes);
    if (const Status status = step(job); status != Status::kOk) return status;
    reduce_inboxes(job, 0, job.source + start, job.target() + start, bytes);
    start += bytes;
  } while (start < total);
  return Status::kOk;
}

// Each rank reduces one slice of a chunk, and a second step shares the slices.
Status Collectives::all_reduce_two_shot(const Job& job) {
  const int rank = channel_.rank(), size = channel_.size();
  const std::size_t total = job.received.row_bytes(), chunk = lane_bytes() * size;
  for (std::size_t start = 0; start < total; start += chunk) {
    const std::size_t bytes = clip(total, start, chunk);
    const std::size_t lines = (bytes + Channel::kCacheLine - 1) / Channel::kCacheLine;
    const std::size_t slice = (lines + size - 1) / size * Channel::kCacheLine;
    const auto offset = [=](int owner) { return std::min(owner * slice, bytes); };
    const auto length = [=](int owner) { return offset(owner + 1) - offset(owner); };
    const std::byte* source = job.source + start;

    copy(channel_.outbox(), source, offset(rank));
    const std::size_t after = offset(rank + 1);
    copy(channel_.outbox() + after, source + after, bytes - after);
    if (const Status status = step(job); status != Status::kOk) return status;
    reduce_inboxes(job, offset(rank), source + offset(rank), channel_.outbox(), length(rank));
    if (const Status status = step(job); status != Status::kOk) return status;
    for (int owner = 0; owner < size; ++owner) {
      copy(job.target() + start + offset(owner), channel_.inbox(owner), length(owner));
    }
  }
  return Status::kOk;
}

// Each rank's whole source becomes its piece of every target.
Status Collectives::gather(const Job& job) {
  const int rank = channel_.rank();
  const std::size_t window = channel_.capacity(), own = job.received.piece_bytes(rank);
  std::size_t start = 0;
  do {
    const std::byte* source = job.source + std::min(start, own);
    copy(channel_.outbox(), source, clip(own, start, window));
    if (const Status status = step(job, own); status != Status::kOk) return status;
    for (int peer = 0; peer < channel_.size(); ++peer) {
      const std::size_t bytes = clip(job.received.piece_bytes(peer), start, window);
      const std::byte* packed = peer == rank ? source : channel_.inbox(peer);
      unpack(job.target(), packed, job.received, peer, start, bytes);
    }
    start += window;
  } while (start < channel_.longest());
  return Status::kOk;
}

// Each rank sends each piece of its source down the lane of the rank that owns it. The owner
// reduces what arrives, or for an all-to-all lays it side by side.
Status Collectives::scatter(const Job& job) {
  const int rank = channel_.rank(), size = channel_.size();
  const std::size_t lane = lane_bytes();
  // Two ranks use the same lane both ways, so that each writes where it has just read.
  const auto lane_to = [=](int owner) { return size == 2 ? 0 : owner * lane; };
  const bool own_is_packed = job.sent.rows == 1;
  std::size_t longest = 0;
  for (int peer = 0; peer < size; ++peer) longest = std::max(longest, job.sent.piece_bytes(peer));

  std::size_t start = 0;
  do {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank && own_is_packed) continue;
      const std::size_t bytes = clip(job.sent.piece_bytes(peer), start, lane);
      std::byte* packed = peer == rank ? own_lane_.data() : channel_.outbox() + lane_to(peer);
      pack(packed, job.source, job.sent, peer, start, bytes);
    }
    if (const Status status = step(job, longest); status != Status::kOk) return status;

    const std::size_t kept = clip(job.sent.piece_bytes(rank), start, lane);
    const std::byte* own = own_lane_.data();
    if (own_is_packed && kept != 0) own = job.source + job.sent.bounds[rank] + start;
    if (job.plan.algorithm == Algorithm::kAllToAll) {
      for (int peer = 0; peer < size; ++peer) {
        const std::size_t bytes = clip(job.received.piece_bytes(peer), start, lane);
        const std::byte* packed = peer == rank ? own : channel_.inbox(peer) + lane_to(rank);
        unpack(job.target(), packed, job.received, peer, start, bytes);
      }
    } else if (kept != 0) {
      reduce_inboxes(job, lane_to(rank), own, job.target() + start, kept);
    }
    start += lane;
  } while (start < channel_.longest());
  return Status::kOk;
}

Status Collectives::step(const Job& job, std::size_t longest) {
  return channel_.step({job.plan.digest, job.plan.balance, longest, job.stamp}, job.watcher);
}

// This rank's part comes from `own`: its copy in the buffer is in the peers' caches by now.
void Collectives::reduce_inboxes(const Job& job, std::size_t offset, const std::byte* own,
                                 std::byte* target, std::size_t bytes) {
  for (int peer = 0; peer < channel_.size(); ++peer) parts_[peer] = channel_.inbox(peer) + offset;
  parts_[channel_.rank()] = own;
  job.kernel(target, parts_.data(), channel_.size(), bytes);
}

// Whole cache lines, and therefore whole elements.
std::size_t Collectives::lane_bytes() const {
  return channel_.capacity() / channel_.size() / Channel::kCacheLine * Channel::kCacheLine;
}

}  // namespace funcol
