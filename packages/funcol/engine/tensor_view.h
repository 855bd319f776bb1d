// A tensor's address and shape, through the C exchange interface of DLPack, version 1.
//
// The layouts are that standard's. PyTorch offers it in a capsule, so its headers are not needed.
#pragma once

#include "stable_abi.h"

#include <cstddef>
#include <cstdint>

namespace funcol {

// `DLTensor`. The shape and the strides are the tensor's own, and last until Python next runs.
struct TensorView {
  std::byte* data;
  std::int32_t device_type, device_index;
  std::int32_t ndim;
  std::uint8_t kind, bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;

  std::byte* address() const { return data + byte_offset; }

  // The codes of `DLDataTypeCode`.
  bool is_exact() const { return kind == 0 || kind == 1 || kind == 6; }  // Integers and bools.
  bool is_float() const { return kind == 2; }
  bool is_bfloat() const { return kind == 4; }
  bool is_complex() const { return kind == 5; }

  bool is_contiguous_on_cpu() const {
    constexpr std::int32_t kCpu = 1;
    std::uint64_t expected = 1;
    for (int dim = ndim - 1; strides != nullptr && dim >= 0; --dim) {
      if (shape[dim] <= 1) continue;
      if (static_cast<std::uint64_t>(strides[dim]) != expected) return false;
      expected *= shape[dim];
    }
    return device_type == kCpu;
  }
};

// The beginning of `DLPackExchangeAPI`.
struct TensorExchange {
  std::uint32_t major, minor;
  const void* older;
  void (*unused[3])();
  int (*view)(void* tensor, TensorView* view);  // Sets a Python error unless it returns 0.

  static const TensorExchange* in(PyObject* capsule) {
    return static_cast<const TensorExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  }
  bool is_usable() const { return major == 1 && view != nullptr; }
};

}  // namespace funcol
