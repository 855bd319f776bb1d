// Reading a kernel's words, and the elements of its operands.

#pragma once

#include <cstring>

#include "kernels.h"

// Nothing here may be shared between the builds for different instruction sets.
namespace kernels {
namespace {

template <class To, class From>
To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

Word least(Word one, Word other) { return one < other ? one : other; }

struct BFloat16 {
  std::uint16_t bits;

  operator float() const { return bits_as<float>(std::uint32_t{bits} << 16); }

  // To the nearest, and to the even one of two.
  static BFloat16 of(float value) {
    const auto wide = bits_as<std::uint32_t>(value);
    const std::uint32_t rounded = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    return {static_cast<std::uint16_t>(value != value ? 0x7FC0 : rounded)};
  }
};

struct Operand {
  char* data;
  Type type;
  const Word* strides_end;

  // Of a dimension that is counted from the last, which is 1.
  Word stride(int back) const { return strides_end[-back]; }
  Word width() const {
    return type == kFloat32 ? 4 : type == kBFloat16 ? 2 : type == kBool ? 1 : 8;
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  float get(Word at) const { return type == kFloat32 ? as<float>()[at] : as<BFloat16>()[at]; }

  void set(Word at, float value) const {
    if (type == kFloat32) {
      as<float>()[at] = value;
    } else {
      as<BFloat16>()[at] = BFloat16::of(value);
    }
  }
};

struct Kernel {
  Kernel(const Word* words, char* const* slots)
      : kind(static_cast<Kind>(words[0])), rank(words[1]), count(words[2]), sizes(words + 4) {
    const Word* at = sizes + rank;
    for (Word i = 0; i < count; ++i, at += 3 + rank) {
      const auto address = reinterpret_cast<std::uintptr_t>(slots[at[0]]) + at[2];
      operands[i] = {reinterpret_cast<char*>(address), static_cast<Type>(at[1]), at + 3 + rank};
    }
    options = at;
    end = at + words[3];
  }

  Word size(int back) const { return sizes[rank - back]; }

  // Calls `work` for each index into all but the `inner` last dimensions, until it gives false.
  template <class Work>
  bool repeat(int inner, Work work) {
    Word index[kMostDims] = {};
    for (;;) {
      if (!work()) return false;
      int back = inner + 1;
      for (; back <= rank && ++index[back] == size(back); ++back) {
        advance(back, 1 - size(back));
        index[back] = 0;
      }
      if (back > rank) return true;
      advance(back, 1);
    }
  }

  void advance(int back, Word steps) {
    for (Word i = 0; i < count; ++i) {
      operands[i].data += steps * operands[i].stride(back) * operands[i].width();
    }
  }

  Kind kind;
  Word rank, count;
  const Word *sizes, *options, *end;
  Operand operands[kMostOperands];
};

float number_in(Word word) { return bits_as<double>(word); }

}  // namespace
}  // namespace kernels
