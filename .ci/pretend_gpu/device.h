// What `operators.cpp` needs of the devices in `device.cpp`.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Storage.h>

namespace pretend_gpu {

c10::Device current_device();

// A device's storage over the memory of a host's, which it keeps and counts as the device's.
c10::Storage adopt(const c10::Storage& on_host, c10::Device device);
bool is_pinned(const void* address);

// One kernel's random numbers, which follow from the seed and the offset of a device's generator.
class Draws {
 public:
  Draws(const std::optional<at::Generator>& given, c10::Device device);
  // Moves the device's generator on, if the kernel has drawn.
  ~Draws();

  const at::Generator& on_host() const { return on_host_; }

 private:
  at::Generator on_device_, on_host_;
};

// Where CUDA makes the host wait. It warns or throws as `torch.cuda.set_sync_debug_mode` says.
void note_synchronization();

}  // namespace pretend_gpu
