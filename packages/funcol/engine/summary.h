// A tensor in 48 bytes. `funcol/_agreement/summaries.py` describes it, and has its twin.
#pragma once

#include <cstdint>

#include "tensor_view.h"

namespace funcol {

struct Summary {
  std::uint64_t exact = 0;
  std::uint32_t bits = 0, length = 0;
  double norm = 0, sums[3] = {};
};

// They return false for what Python has to take. The first may then have set an error.
bool summarize_tensor(const TensorExchange& exchange, void* tensor, Summary& summary);
bool summarize_number(double number, Summary& summary);

}  // namespace funcol
