// Every collective as what each peer is sent, and what becomes of what arrives.

#include "job.h"

#include <algorithm>

#include "formats.h"

namespace funcol::cuda {
namespace {

std::size_t divide_up(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

// An equal share of `bytes`, in whole vectors, and therefore in whole elements.
std::size_t share_of(std::size_t bytes, int ways) {
  return divide_up(divide_up(bytes, ways), kVectorBytes) * kVectorBytes;
}

Piece stretch(const void* tensor, std::size_t start, std::size_t bytes) {
  // An empty tensor's address is null, to which nothing may be added.
  if (bytes == 0) return {};
  return {static_cast<char*>(const_cast<void*>(tensor)) + start, bytes, bytes, 0, 0};
}

Piece piece_of(const void* tensor, const Split& split, int rank) {
  Piece piece = stretch(tensor, split.bounds[rank], split.piece_bytes(rank));
  if (split.rows > 1 && piece.bytes != 0) {
    piece.run = split.run_bytes(rank);
    piece.pitch = split.row_bytes();
  }
  return piece;
}

void plan_all_reduce(Job& job, const void* source, void* target, std::size_t bytes) {
  const int size = job.caller.size;
  // Between two ranks, two shots would move as many bytes as one.
  if (size == 2 || bytes <= job.geometry.one_shot_bytes) {
    job.arrival = Arrival::kReduce;
    std::fill_n(job.sent, size, stretch(source, 0, bytes));
    job.received[job.caller.rank] = stretch(target, 0, bytes);
    return;
  }
  job.arrival = Arrival::kReduceAndShare;
  const std::size_t slice = share_of(bytes, size);
  for (int owner = 0; owner < size; ++owner) {
    const std::size_t start = std::min(owner * slice, bytes);
    job.sent[owner] = stretch(source, start, std::min(slice, bytes - start));
    job.received[owner] = stretch(target, start, std::min(slice, bytes - start));
  }
}

// Returns how many blocks get a tile.
int cut_into_tiles(Piece& piece, const Geometry& geometry) {
  piece.tile = std::clamp<std::size_t>(share_of(piece.bytes, geometry.blocks), geometry.least_tile,
                                       geometry.lane_bytes);
  return std::min<std::size_t>(divide_up(piece.bytes, piece.tile), geometry.blocks);
}

struct IsDefined {
  template <class Format, Reduction R>
  bool operator()(Way<Format, R>) const {
    return true;
  }
  bool operator()() const { return false; }
};

}  // namespace

std::size_t memory_bytes(const Geometry& geometry, int size) {
  return sizeof(Header) + std::size_t{geometry.lane_bytes} * geometry.blocks * 2 * size;
}

bool supports(const Plan& plan) {
  switch (plan.algorithm) {
    case Algorithm::kAllReduce:
    case Algorithm::kReduceScatter: return with_way(plan.element, plan.reduction, IsDefined{});
    case Algorithm::kAllToAll:
    case Algorithm::kGather: return true;
  }
  return false;
}

Job make_job(const Caller& caller, const Geometry& geometry, const Plan& plan, const void* source,
             void* target) {
  // Even with no data one block runs, so that calls are always compared.
  Job job{caller,         geometry,    1,            Arrival::kCopy, plan.element,
          plan.reduction, plan.digest, plan.balance, {},             {}};
  const int rank = caller.rank, size = caller.size;
  const Split from = plan.source(size), into = plan.target(size);
  switch (plan.algorithm) {
    case Algorithm::kAllReduce: plan_all_reduce(job, source, target, into.row_bytes()); break;
    case Algorithm::kGather:
      std::fill_n(job.sent, size, stretch(source, 0, into.piece_bytes(rank)));
      for (int peer = 0; peer < size; ++peer) job.received[peer] = piece_of(target, into, peer);
      break;
    case Algorithm::kReduceScatter:
      job.arrival = Arrival::kReduce;
      for (int peer = 0; peer < size; ++peer) job.sent[peer] = piece_of(source, from, peer);
      job.received[rank] = stretch(target, 0, from.piece_bytes(rank));
      break;
    case Algorithm::kAllToAll:
      // Ranks must launch the same blocks, and none knows what two others exchange.
      job.busy_blocks = geometry.blocks;
      for (int peer = 0; peer < size; ++peer) {
        job.sent[peer] = piece_of(source, from, peer);
        job.received[peer] = piece_of(target, into, peer);
      }
      break;
  }
  for (int peer = 0; peer < size; ++peer) {
    job.busy_blocks = std::max({job.busy_blocks, cut_into_tiles(job.sent[peer], geometry),
                                cut_into_tiles(job.received[peer], geometry)});
  }
  return job;
}

}  // namespace funcol::cuda
