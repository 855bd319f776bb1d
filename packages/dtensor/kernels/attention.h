// Attention of a few queries that share their keys.
//
// The last dimensions are the queries, the keys and the depth. The operands are the result, the
// queries, keys and values, room for the scores, and perhaps a mask to add. The option is the
// scale.

#pragma once

#include "functions.h"
#include "products.h"

namespace kernels {
namespace {

struct Range {
  Word first, end;
};

// The keys that have any weight. A cache's free room and a batch's padding are at the ends.
Range unmasked(const Operand& mask, Word queries, Word keys) {
  Range all{keys, 0};
  for (Word query = 0; query < (mask.stride(3) ? queries : 1); ++query) {
    // Minus infinity, or the least finite number.
    const auto is_masked = [&](Word key) {
      return mask.get(query * mask.stride(3) + key * mask.stride(2)) < -3e38f;
    };
    Word first = 0, end = keys;
    while (first < end && is_masked(first)) ++first;
    if (first == end) return {0, keys};
    while (is_masked(end - 1)) --end;
    all = {least(all.first, first), all.end > end ? all.end : end};
  }
  return all;
}

template <class T>
void attention(const Kernel& kernel) {
  const Operand &result = kernel.operands[0], &queries = kernel.operands[1];
  const Operand &keys = kernel.operands[2], &values = kernel.operands[3];
  const Operand* const mask = kernel.count > 5 ? &kernel.operands[5] : nullptr;
  const Word rows = kernel.size(3), depth = kernel.size(1);
  const auto [first, end] = mask ? unmasked(*mask, rows, kernel.size(2)) : Range{0, kernel.size(2)};
  const Word count = end - first;
  const auto lines_of = [first = first, count](const Operand& operand) {
    return Lines<T>{operand.as<T>() + first * operand.stride(2), operand.stride(2), count};
  };

  float* const scores = kernel.operands[4].as<float>();
  const float scale = number_in(kernel.options[0]);
  dots({queries.as<T>(), queries.stride(3), rows}, lines_of(keys), depth,
       [=](Word row, Word key, float sum) { scores[row * count + key] = sum * scale; });

  float totals[kMostRows];
  for (Word row = 0; row < rows; ++row) {
    float* const own = scores + row * count;
    for (Word key = 0; mask && key < count; ++key) {
      own[key] += mask->get(row * mask->stride(3) + (first + key) * mask->stride(2));
    }
    const float largest = largest_of(own, count, -__builtin_inff());
    // As in PyTorch, a query that may see no key gives zeros.
    const float shift = largest == -__builtin_inff() ? 0.f : largest;
    for (Word key = 0; key < count; ++key) own[key] = exp_of(own[key] - shift);
    totals[row] = sum_of(own, count);
    if (totals[row] == 0) totals[row] = 1;
  }

  weighted_sums(Lines<float>{scores, count, rows}, lines_of(values), depth,
                [&](Word row, Word at, float sum) {
                  result.set(row * result.stride(3) + at * result.stride(1), sum / totals[row]);
                });
}

}  // namespace
}  // namespace kernels
