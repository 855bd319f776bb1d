// What the threads of a block do with one tile: copy it to or from a lane, reduce it, or spoil it.
//
// Lanes are aligned and padded, so only the tensor's side can be unaligned or ragged.
#pragma once

#include "formats.h"
#include "job.h"

namespace funcol::cuda {
namespace {

template <class T>
struct alignas(kVectorBytes) VectorOf {
  static constexpr int kLength = kVectorBytes / sizeof(T);
  T items[kLength];
};
using Vector = VectorOf<std::uint32_t>;

struct Tile {
  const Piece& piece;
  std::uint64_t start;
  std::uint32_t bytes;

  FUNCOL_DEVICE char* at(std::uint32_t offset) const {
    const std::uint64_t position = start + offset;
    if (piece.pitch == 0) return piece.address + position;
    return piece.address + position / piece.run * piece.pitch + position % piece.run;
  }

  // The widest word that is aligned in every run.
  FUNCOL_DEVICE std::uint32_t word_bytes() const {
    std::uint64_t bits = reinterpret_cast<std::uintptr_t>(piece.address) | kVectorBytes;
    if (piece.pitch != 0) bits |= piece.run | piece.pitch;
    return static_cast<std::uint32_t>(bits & (~bits + 1));
  }
};

FUNCOL_DEVICE Tile tile_of(const Piece& piece, std::uint64_t index) {
  const std::uint64_t start = index * piece.tile;
  const std::uint64_t left = start < piece.bytes ? piece.bytes - start : 0;
  return {piece, start, left < piece.tile ? static_cast<std::uint32_t>(left) : piece.tile};
}

enum Direction { kIntoLane, kOutOfLane };

template <Direction D, class Word, class Machine>
FUNCOL_DEVICE void copy_words(const Machine& machine, const Tile& tile, char* lane,
                              std::uint32_t begin, std::uint32_t end) {
  // Several loads are in flight before the first store waits for one.
  constexpr int kBatch = 4;
  const std::uint32_t stride = machine.threads() * sizeof(Word);
  const std::uint32_t first = begin + machine.thread() * sizeof(Word);
  for (std::uint32_t at = first; at < end; at += kBatch * stride) {
    Word words[kBatch] = {};
    char* places[kBatch] = {};
    FUNCOL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const std::uint32_t offset = at + i * stride;
      if (offset >= end) continue;
      char* in_tensor = tile.at(offset);
      words[i] = *reinterpret_cast<const Word*>(D == kIntoLane ? in_tensor : lane + offset);
      places[i] = D == kIntoLane ? lane + offset : in_tensor;
    }
    FUNCOL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * stride < end) *reinterpret_cast<Word*>(places[i]) = words[i];
    }
  }
}

template <Direction D, class Machine>
FUNCOL_DEVICE void copy(const Machine& machine, const Tile& tile, char* lane) {
  if (tile.bytes == 0) return;
  const std::uint32_t width = tile.word_bytes();
  const std::uint32_t whole = width == 1 ? 0 : tile.bytes & ~(width - 1);
  switch (width) {
    case 16: copy_words<D, Vector>(machine, tile, lane, 0, whole); break;
    case 8: copy_words<D, std::uint64_t>(machine, tile, lane, 0, whole); break;
    case 4: copy_words<D, std::uint32_t>(machine, tile, lane, 0, whole); break;
    case 2: copy_words<D, std::uint16_t>(machine, tile, lane, 0, whole); break;
  }
  copy_words<D, std::uint8_t>(machine, tile, lane, whole, tile.bytes);
}

// Stores as much of a vector as lies in an unbroken tile.
FUNCOL_DEVICE void store(const Tile& tile, std::uint32_t offset, Vector vector) {
  char* place = tile.piece.address + tile.start + offset;
  if (offset + kVectorBytes <= tile.bytes && tile.word_bytes() == kVectorBytes) {
    *reinterpret_cast<Vector*>(place) = vector;
    return;
  }
  const auto bytes = bit_cast<VectorOf<char>>(vector);
  FUNCOL_UNROLL
  for (std::uint32_t i = 0; i < kVectorBytes; ++i) {
    if (offset + i < tile.bytes) place[i] = bytes.items[i];
  }
}

// With all bits set, a float is a NaN. A result that is read before the error comes shows it.
template <class Machine>
FUNCOL_DEVICE void spoil(const Machine& machine, const Tile& tile) {
  FUNCOL_NO_UNROLL
  for (std::uint32_t at = machine.thread(); at < tile.bytes; at += machine.threads()) {
    *reinterpret_cast<std::uint8_t*>(tile.at(at)) = 0xff;
  }
}

// Reduces one vector of each of two or more lanes, left to right, so all ranks get the same bits.
struct Reducer {
  const char* first;
  std::size_t stride;
  int count;

  template <class Format, Reduction R>
  FUNCOL_DEVICE Vector operator()(Way<Format, R>) const {
    using Items = VectorOf<typename Format::Stored>;
    typename Format::Wide totals[Items::kLength];
    Items items = load<Items>(0), next = load<Items>(1);
    FUNCOL_UNROLL
    for (int i = 0; i < Items::kLength; ++i) totals[i] = Format::widen(items.items[i]);
    FUNCOL_NO_UNROLL
    for (int part = 1; part < count; ++part) {
      items = next;
      if (part + 1 < count) next = load<Items>(part + 1);
      FUNCOL_UNROLL
      for (int i = 0; i < Items::kLength; ++i) {
        totals[i] = combine<R>(totals[i], Format::widen(items.items[i]));
      }
    }
    FUNCOL_UNROLL
    for (int i = 0; i < Items::kLength; ++i) items.items[i] = finish<Format, R>(totals[i], count);
    return bit_cast<Vector>(items);
  }

  // `supports` keeps such a job from being launched.
  FUNCOL_DEVICE Vector operator()() const { return {}; }

  template <class Items>
  FUNCOL_DEVICE Items load(int part) const {
    return bit_cast<Items>(*reinterpret_cast<const Vector*>(first + part * stride));
  }
};

}  // namespace
}  // namespace funcol::cuda
