// What the kernel is given, and the memory that it shares with its peers and with its host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan.h"

namespace funcol::cuda {

constexpr int kMaxRanks = 16;
constexpr int kMaxBlocks = 32;
constexpr std::size_t kVectorBytes = 16;
constexpr std::size_t kTextBytes = 256;

// How work is cut up. All ranks of a group have the same. Tiles are multiples of a vector.
struct Geometry {
  int blocks;
  int threads;
  std::uint32_t least_tile;
  std::uint32_t lane_bytes;  // The largest tile.
  std::size_t one_shot_bytes;
};

// What a rank says to a peer at a step. The rest is written before `step` is released.
struct alignas(32) Flag {
  std::uint32_t step;
  std::uint32_t has_more;
  std::uint64_t digest;
  std::uint64_t balance;
};

// The start of a rank's device memory. Its lanes follow, in the order of its flags.
struct alignas(256) Header {
  Flag flags[kMaxBlocks][2][kMaxRanks];  // By block, parity of the step and sender.
  // Peers never touch the rest. Counting here, not in the arguments, is what lets a graph replay.
  std::uint32_t steps[kMaxBlocks];
  std::uint32_t busy[kMaxBlocks];
  std::uint32_t failed;
};

enum Fault : std::uint32_t { kNoFault, kMismatch, kPeerLost, kTimeout, kOverlap };

// Host memory that the GPU can reach, so that the two talk without synchronising.
struct Mailbox {
  std::uint32_t gone;  // From the host: a bit for each peer that will not come.
  // While a wait is long: how long it has been for each peer, and in which collective.
  std::uint32_t waited_ms[kMaxRanks];
  std::uint32_t waiting_in;
  // The first fault. The rest is written once, before `fault` is released.
  std::uint32_t fault;
  std::uint32_t blamed;  // A bit for each peer.
  std::uint32_t number;
  char text[kTextBytes];
};

// Part of a tensor: `bytes` in runs of `run`, which begin `pitch` apart. It is dealt out to the
// blocks in tiles, one each a round. The tile follows from `bytes` alone, so both ends agree on it.
struct Piece {
  char* address;
  std::uint64_t bytes;
  std::uint64_t run;
  std::uint64_t pitch;
  std::uint32_t tile;
};

// What a rank does with the tiles that its peers have sent.
enum class Arrival : std::uint32_t {
  kCopy,            // From each peer, into `received`.
  kReduce,          // Into `received[rank]`.
  kReduceAndShare,  // Send the result to all, and copy what comes into `received`.
};

// Who calls, and how: the part of a job that does not come from the plan.
struct Caller {
  int rank;
  int size;
  Header* headers[kMaxRanks];
  Mailbox* mailbox;
  std::uint64_t timeout_ns;
  // For the error, should there be one.
  std::uint32_t number;
  char text[kTextBytes];
};

struct Job {
  Caller caller;
  Geometry geometry;
  int busy_blocks;  // How many to launch.
  Arrival arrival;
  Element element;
  Reduction reduction;
  std::uint64_t digest;
  std::uint64_t balance;
  Piece sent[kMaxRanks];
  Piece received[kMaxRanks];
};

// The device memory that each rank of a group needs. It starts zeroed.
std::size_t memory_bytes(const Geometry& geometry, int size);

// Whether the plan names an algorithm and, if that reduces, a reduction that its type has.
bool supports(const Plan& plan);

Job make_job(const Caller& caller, const Geometry& geometry, const Plan& plan, const void* source,
             void* target);

}  // namespace funcol::cuda
