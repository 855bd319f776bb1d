// The body of the kernel, which carries out every collective. It compiles for the host too.
//
// Blocks never wait for each other. In each round a block sends every peer one tile, takes a step,
// and handles the tiles that came. A message that fits the lanes takes one round.
#pragma once

#include "steps.h"
#include "tiles.h"

namespace funcol::cuda {
namespace {

template <class Machine>
FUNCOL_DEVICE void reduce_inboxes(const Job& job, const Machine& machine,
                                  const Steps<Machine>& steps, const Tile& tile) {
  const std::uint32_t stride = machine.threads() * kVectorBytes;
  for (std::uint32_t at = machine.thread() * kVectorBytes; at < tile.bytes; at += stride) {
    const Reducer reducer{steps.inbox(0) + at, job.geometry.lane_bytes, job.caller.size};
    const Vector total = with_way(job.element, job.reduction, reducer);
    if (job.arrival == Arrival::kReduce) {
      store(tile, at, total);
      continue;
    }
    for (int peer = 0; peer < job.caller.size; ++peer) {
      *reinterpret_cast<Vector*>(steps.outbox(peer) + at) = total;
    }
  }
}

// Returns false after a fault.
template <class Machine>
FUNCOL_DEVICE bool run_rounds(const Job& job, const Machine& machine, Steps<Machine>& steps) {
  const int rank = job.caller.rank, size = job.caller.size, blocks = job.geometry.blocks;
  bool has_more = true;
  for (std::uint64_t index = machine.block(); has_more; index += blocks) {
    has_more = false;
    FUNCOL_NO_UNROLL
    for (int turn = 1; turn <= size; ++turn) {
      // Each rank begins with another peer, so that they do not all queue for one link.
      const int peer = (rank + turn) % size;
      copy<kIntoLane>(machine, tile_of(job.sent[peer], index), steps.outbox(peer));
      has_more |= tile_of(job.sent[peer], index + blocks).bytes != 0;
    }
    if (!steps.step(has_more)) return false;
    if (job.arrival != Arrival::kCopy) {
      reduce_inboxes(job, machine, steps, tile_of(job.received[rank], index));
    }
    if (job.arrival == Arrival::kReduce) continue;
    if (job.arrival == Arrival::kReduceAndShare && !steps.step(has_more)) return false;
    FUNCOL_NO_UNROLL
    for (int peer = 0; peer < size; ++peer) {
      copy<kOutOfLane>(machine, tile_of(job.received[peer], index), steps.inbox(peer));
    }
  }
  return true;
}

template <class Machine>
FUNCOL_DEVICE void run_thread(const Job& job, const Machine& machine) {
  Steps<Machine> steps(job, machine);
  if (steps.begin() && run_rounds(job, machine, steps)) {
    steps.end();
    return;
  }
  FUNCOL_NO_UNROLL
  for (int peer = 0; peer < job.caller.size; ++peer) {
    const Piece& piece = job.received[peer];
    for (std::uint64_t index = machine.block(); index * piece.tile < piece.bytes;
         index += job.geometry.blocks) {
      spoil(machine, tile_of(piece, index));
    }
  }
}

}  // namespace
}  // namespace funcol::cuda
