#include "summary.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "formats.h"

namespace funcol {
namespace {

constexpr int kSums = 3, kWidth = 32;
constexpr std::size_t kRowsAtOnce = 128;  // They stay cached, and their sums keep their digits.
constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15, kFirstColumn = (1ull << 40) + 31456;

inline std::uint64_t scrambled(std::uint64_t word) {
  word *= kOdd;
  return (word ^ (word >> 32)) * kOdd;
}

inline std::uint64_t placed(std::uint64_t word, std::uint64_t index) {
  word = scrambled(word ^ scrambled(index + 1));
  return scrambled(word ^ (word >> 32));
}

// From 0.5 to 1.5, of either sign, so that no element goes unseen.
inline float weight(std::uint64_t word, int sum) {
  const float fraction = static_cast<std::int16_t>(word >> (16 * (sum + 1))) / 32768.0f;
  return fraction + std::copysign(0.5f, fraction);
}

struct ColumnWeights {
  float of[kSums][kWidth];
  ColumnWeights() {
    for (int at = 0; at < kSums * kWidth; ++at) {
      of[at / kWidth][at % kWidth] = weight(scrambled(kFirstColumn + at % kWidth), at / kWidth);
    }
  }
};
const ColumnWeights kColumns;

// Adds `count` rows, from `first` on, to the sums of `kSome` columns, which stay in registers.
template <int kSome, class Real, class Read>
__attribute__((always_inline)) inline void add_rows(Real (&sums)[kSums + 1][kWidth], int column,
                                                    const float (*weights)[kSums],
                                                    std::size_t first, int count, Read read) {
  typedef Real Lanes __attribute__((vector_size(kSome * sizeof(Real))));
  Lanes own[kSums + 1];
  for (int sum = 0; sum <= kSums; ++sum) std::memcpy(&own[sum], &sums[sum][column], sizeof(Lanes));
  for (int row = 0; row < count; ++row) {
    Lanes values;
    for (int at = 0; at < kSome; ++at) values[at] = read((first + row) * kWidth + column + at);
    for (int sum = 0; sum < kSums; ++sum) own[sum] += values * Real{weights[row][sum]};
    own[kSums] += values * values;
  }
  for (int sum = 0; sum <= kSums; ++sum) std::memcpy(&sums[sum][column], &own[sum], sizeof(Lanes));
}

// The elements lie in rows of `kWidth`. Each has the product of its row's and its column's weight.
template <class Real, class Read>
__attribute__((always_inline)) inline void add_up(Summary& summary, std::size_t count, Read read) {
  constexpr int kSome = 32 / sizeof(Real);
  const auto padded = [=](std::size_t at) { return at < count ? Real(read(at)) : 0; };
  constexpr int kTotals = 4;  // Of each sum, so that they are added abreast.
  double totals[kSums + 1][kTotals] = {};
  for (std::size_t row = 0; row * kWidth < count; row += kRowsAtOnce) {
    const std::size_t left = std::min(count - row * kWidth, kRowsAtOnce * kWidth);
    const int whole = left / kWidth, is_ragged = left % kWidth != 0;
    float weights[kRowsAtOnce][kSums];
    for (int at = 0; at < whole + is_ragged; ++at) {
      for (int sum = 0; sum < kSums; ++sum) weights[at][sum] = weight(scrambled(row + at + 1), sum);
    }
    Real columns[kSums + 1][kWidth] = {};
    for (int column = 0; column < kWidth; column += kSome) {
      add_rows<kSome>(columns, column, weights, row, whole, read);
      if (is_ragged) add_rows<kSome>(columns, column, weights + whole, row + whole, 1, padded);
    }
    for (int at = 0; at < kWidth; at += kTotals) {
      for (int lane = 0; lane < kTotals; ++lane) {
        for (int sum = 0; sum < kSums; ++sum) {
          totals[sum][lane] += columns[sum][at + lane] * double{kColumns.of[sum][at + lane]};
        }
        totals[kSums][lane] += columns[kSums][at + lane];
      }
    }
  }
  const auto total = [&](int at) { return std::accumulate(totals[at], totals[at] + kTotals, 0.); };
  for (int sum = 0; sum < kSums; ++sum) summary.sums[sum] = total(sum);
  summary.norm = std::sqrt(total(kSums));
}

template <class Format>
struct Reader {
  const typename Format::Stored* data;
  __attribute__((always_inline)) auto operator()(std::size_t at) const {
    return Format::widen(data[at]);
  }
};

#ifdef __x86_64__
template <class Format>
__attribute__((target("avx2"))) void add_up_with_avx2(Summary& summary, std::size_t count,
                                                      Reader<Format> read) {
  add_up<typename Format::Wide>(summary, count, read);
}
#endif

template <class Format>
void summarize_floats(Summary& summary, const void* data, std::size_t count) {
  const Reader<Format> read{static_cast<const typename Format::Stored*>(data)};
  Summary quick = summary;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    add_up_with_avx2(quick, count, read);
  } else
#endif
    add_up<typename Format::Wide>(quick, count, read);
  if (quick.norm > 1e-12 && quick.norm < 1e18) {
    summary = quick;
    return;
  }
  // The squares may have overflowed or vanished, or an element is not finite.
  const double bound = sizeof(typename Format::Stored) == sizeof(double) ? INFINITY : 1e37;
  double largest = 0;
  for (std::size_t at = 0; at < count; ++at) {
    const double value = read(at);
    if (std::abs(value) < bound) {
      largest = std::max(largest, std::abs(value));
    } else {
      summary.exact += placed((value > 0) + 2 * (value < 0), at);
    }
  }
  if (largest == 0) return;
  add_up<double>(summary, count, [=](std::size_t at) {
    const double value = read(at);
    return std::abs(value) < bound ? value / largest : 0;
  });
  for (double& sum : summary.sums) sum /= summary.norm;
  summary.norm = std::min(summary.norm * largest, 1e300);
  for (double& sum : summary.sums) sum *= summary.norm;
}

void summarize_bytes(Summary& summary, const std::byte* data, std::size_t bytes) {
  std::uint64_t word = 0;
  for (std::size_t at = 0; at < bytes / 8; ++at) {
    std::memcpy(&word, data + 8 * at, 8);
    summary.exact += placed(word, at);
  }
  if (bytes % 8 == 0) return;
  word = 0;
  std::memcpy(&word, data + bytes / 8 * 8, bytes % 8);
  summary.exact += placed(word, bytes / 8);
}

}  // namespace

bool summarize_tensor(const TensorExchange& exchange, void* tensor, Summary& summary) {
  TensorView view;
  if (exchange.view(tensor, &view) != 0) return false;
  std::size_t count = 1;
  for (int dim = 0; dim < view.ndim; ++dim) {
    count *= view.shape[dim];
    summary.exact += placed(view.shape[dim], kFirstColumn + dim);
  }
  if (!view.is_contiguous_on_cpu() || (view.data == nullptr && count != 0)) return false;
  const std::byte* data = view.address();
  summary.bits = view.is_exact() ? 0 : view.bits;
  summary.length = view.is_exact() ? 0 : std::min<std::size_t>(count, INT32_MAX);
  if (view.is_exact()) {
    summarize_bytes(summary, data, count * view.bits / 8);
  } else if (view.is_bfloat() && view.bits == 16) {
    summarize_floats<BFloat16>(summary, data, count);
  } else if (view.is_float() && view.bits == 16) {
    summarize_floats<Float16>(summary, data, count);
  } else if (view.is_float() && view.bits == 32) {
    summarize_floats<Plain<float>>(summary, data, count);
  } else if (view.is_float() && view.bits == 64) {
    summarize_floats<Plain<double>>(summary, data, count);
  } else {
    return false;
  }
  return true;
}

bool summarize_number(double number, Summary& summary) {
  summary = {1, 64, 1, std::abs(number), {number + 0.0, 0, 0}};
  return summary.norm < 1e300;
}

}  // namespace funcol
