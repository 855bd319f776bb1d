// One rank's part in one collective, as `_transports/plan.py` writes it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reduce.h"

namespace funcol {

enum class Algorithm : std::uint64_t { kAllReduce, kGather, kReduceScatter, kAllToAll };

// A tensor seen as `rows` rows that are each cut at the same bounds, into one piece for each rank.
// That is a split along any dimension, so no collective has to transpose.
struct Split {
  std::size_t rows;
  const std::uint64_t* bounds;  // In bytes from the row's start; one more than there are ranks.
  int ranks;

  std::size_t row_bytes() const { return bounds[ranks]; }
  std::size_t run_bytes(int rank) const { return bounds[rank + 1] - bounds[rank]; }
  std::size_t piece_bytes(int rank) const { return rows * run_bytes(rank); }
};

// Followed in memory by the bounds of the source, and then by those of the target.
struct Plan {
  Algorithm algorithm;
  Element element;
  Reduction reduction;
  // Calls fit together when their digests are equal and their balances add up to zero.
  std::uint64_t digest;
  std::uint64_t balance;
  std::uint64_t rows;

  static std::size_t bytes(int ranks) {
    return sizeof(Plan) + 2 * (ranks + 1) * sizeof(std::uint64_t);
  }
  Split source(int ranks) const { return {rows, bounds(), ranks}; }
  Split target(int ranks) const { return {rows, bounds() + ranks + 1, ranks}; }

 private:
  const std::uint64_t* bounds() const { return reinterpret_cast<const std::uint64_t*>(this + 1); }
};

}  // namespace funcol
