// All that the binding needs of CUDA. `runtime.cu` gives it, and `tests/host_runtime.cpp` stands
// in for that where there is no GPU.
#pragma once

#include <memory>
#include <string>

#include "job.h"

namespace funcol::cuda {

// One rank's memory on one device, and its launches. For one thread at a time.
//
// Every method makes the device the thread's current one, and throws std::runtime_error if CUDA
// fails. The destructor frees nothing: it can run where CUDA must not be called, as after a fork.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual Geometry geometry() const = 0;
  virtual Header* memory() const = 0;
  virtual Mailbox* mailbox() const = 0;

  // What another process needs to `open` this rank's memory.
  virtual std::string handle() = 0;
  virtual Header* open(const std::string& handle) = 0;

  // Returns at once. The job runs after those launched before it, on whatever stream.
  virtual void launch(const Job& job, void* stream) = 0;
  virtual void synchronize() = 0;

  virtual void close_peers() = 0;
  // Only once no peer has the memory open.
  virtual void free() = 0;
};

std::unique_ptr<Runtime> make_runtime(int device, int group_size);

// What the kernel was compiled with and for. Asking does not initialise CUDA.
std::string describe_build();

}  // namespace funcol::cuda
