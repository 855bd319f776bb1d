// A formula of each element, perhaps reduced along the last dimension.
//
// The first operand is the result. The options are an `Ending`, the limit and the stride of an
// index, and then four words for each operation: its `Code`, and three registers, an operand or a
// number. Operation i fills register i.

#pragma once

#include "functions.h"
#include "vectors.h"

namespace kernels {
namespace {

// With `kIndexed`, the last operand says where in the result each row goes.
enum Ending : Word { kStored, kIndexed, kSummed, kLargest };

enum Code : Word {
  kLoad, kNumber, kAdd, kSub, kMul, kDiv, kLarger, kWhere,
  kNeg, kSqrt, kExp, kTanh, kErf, kRound,
};

constexpr Word kBlock = 192;

template <class Formula>
const float* fill(float* __restrict into, Word count, Formula formula) {
  for (Word i = 0; i < count; ++i) into[i] = formula(i);
  return into;
}

template <class T>
const float* widened(const T* from, Word step, float* into, Word count) {
  if (step == 1) return fill(into, count, [=](Word i) -> float { return from[i]; });
  if (step == 0) return fill(into, count, [value = float(*from)](Word) { return value; });
  return fill(into, count, [=](Word i) -> float { return from[i * step]; });
}

const float* fetch(const Operand& operand, Word first, float* into, Word count) {
  const Word step = operand.stride(1), at = first * step;
  if (operand.type == kBool) return widened(operand.as<std::uint8_t>() + at, step, into, count);
  if (operand.type == kBFloat16) return widened(operand.as<BFloat16>() + at, step, into, count);
  const float* from = operand.as<float>() + at;
  return step == 1 ? from : widened(from, step, into, count);
}

const float* apply(Code code, const float* a, const float* b, const float* c, float* into, Word n) {
  switch (code) {
    case kAdd: return fill(into, n, [=](Word i) { return a[i] + b[i]; });
    case kSub: return fill(into, n, [=](Word i) { return a[i] - b[i]; });
    case kMul: return fill(into, n, [=](Word i) { return a[i] * b[i]; });
    case kDiv: return fill(into, n, [=](Word i) { return a[i] / b[i]; });
    case kLarger: return fill(into, n, [=](Word i) { return a[i] < b[i] ? b[i] : a[i]; });
    case kWhere:
      return fill(into, n, [=](Word i) {
        const float yes = b[i], no = c[i];
        return a[i] != 0 ? yes : no;
      });
    case kNeg: return fill(into, n, [=](Word i) { return -a[i]; });
    case kSqrt: return fill(into, n, [=](Word i) { return __builtin_sqrtf(a[i]); });
    case kExp: return fill(into, n, [=](Word i) { return exp_of(a[i]); });
    case kTanh: return fill(into, n, [=](Word i) { return tanh_of(a[i]); });
    case kErf: return fill(into, n, [=](Word i) { return erf_of(a[i]); });
    default: return fill(into, n, [=](Word i) -> float { return BFloat16::of(a[i]); });
  }
}

void store(const Operand& result, Word at, const float* values, Word count) {
  const Word step = result.stride(1);
  if (step != 1) {
    for (Word i = 0; i < count; ++i) result.set(at + i * step, values[i]);
  } else if (result.type == kFloat32) {
    std::memmove(result.as<float>() + at, values, count * sizeof(float));
  } else {
    BFloat16* const into = result.as<BFloat16>() + at;
    for (Word i = 0; i < count; ++i) into[i] = BFloat16::of(values[i]);
  }
}

bool map_row(const Kernel& kernel) {
  const Operand& result = kernel.operands[0];
  const auto ending = static_cast<Ending>(kernel.options[0]);
  Word start = 0;
  if (ending == kIndexed) {
    const Word index = *kernel.operands[kernel.count - 1].as<Word>();
    if (index < 0 || index >= kernel.options[1]) return false;
    start = index * kernel.options[2];
  }
  alignas(64) float blocks[kMostRegisters][kBlock];
  const float* registers[kMostRegisters];
  double sum = 0;
  float largest = -__builtin_inff();
  for (Word first = 0; first < kernel.size(1); first += kBlock) {
    const Word count = least(kBlock, kernel.size(1) - first);
    const float* values = nullptr;
    Word next = 0;
    for (const Word* at = kernel.options + 3; at != kernel.end; at += 4) {
      float* const into = blocks[next];
      if (at[0] == kLoad) {
        values = fetch(kernel.operands[at[1]], first, into, count);
      } else if (at[0] == kNumber) {
        values = fill(into, count, [number = number_in(at[1])](Word) { return number; });
      } else {
        const float *a = registers[at[1]], *b = registers[at[2]], *c = registers[at[3]];
        values = apply(static_cast<Code>(at[0]), a, b, c, into, count);
      }
      registers[next++] = values;
    }
    if (ending == kSummed) {
      sum += sum_of(values, count);
    } else if (ending == kLargest) {
      largest = largest_of(values, count, largest);
    } else {
      store(result, start + first * result.stride(1), values, count);
    }
  }
  if (ending >= kSummed) result.set(0, ending == kSummed ? static_cast<float>(sum) : largest);
  return true;
}

}  // namespace
}  // namespace kernels
