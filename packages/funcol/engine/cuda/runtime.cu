// The kernel's entry point, and every call of the CUDA runtime.

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>
#include <vector>

#include "kernel.h"
#include "runtime.h"

namespace funcol::cuda {
namespace {

constexpr int kThreads = 512;
// Ranks that share a GPU take turns on it at every step, so large lanes matter most to them.
constexpr std::size_t kAllLanesBytes = 32 << 20;
constexpr std::size_t kOneShotBytes = 256 << 10;

// Flags cross devices and the mailbox crosses to the host, so all have system scope.
struct Gpu {
  static constexpr int kSpins = 256;

  FUNCOL_DEVICE int thread() const { return threadIdx.x; }
  FUNCOL_DEVICE int threads() const { return kThreads; }
  FUNCOL_DEVICE int block() const { return blockIdx.x; }
  FUNCOL_DEVICE void barrier() const { __syncthreads(); }
  FUNCOL_DEVICE bool barrier_or(bool vote) const { return __syncthreads_or(vote) != 0; }
  FUNCOL_DEVICE void pause() const { __nanosleep(500); }

  FUNCOL_DEVICE std::uint64_t nanoseconds() const {
    std::uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }
  FUNCOL_DEVICE std::uint32_t load(const std::uint32_t& word) const {
    std::uint32_t value;
    asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
    return value;
  }
  FUNCOL_DEVICE std::uint32_t acquire(const std::uint32_t& word) const {
    std::uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
    return value;
  }
  FUNCOL_DEVICE void store(std::uint32_t& word, std::uint32_t value) const {
    asm volatile("st.relaxed.sys.u32 [%0], %1;" : : "l"(&word), "r"(value) : "memory");
  }
  FUNCOL_DEVICE void release(std::uint32_t& word, std::uint32_t value) const {
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(&word), "r"(value) : "memory");
  }
  // Only on the rank's own memory: not every link between GPUs carries atomics.
  FUNCOL_DEVICE std::uint32_t exchange(std::uint32_t& word, std::uint32_t value) const {
    return atomicExch(&word, value);
  }
};

// Without `__grid_constant__`, indexing the job would make each thread copy it.
__global__ void __launch_bounds__(kThreads, 2) funcol_collective(const __grid_constant__ Job job) {
  run_thread(job, Gpu{});
}

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(status));
}

#define FUNCOL_CALL(function, ...) check(function(__VA_ARGS__), #function)

class CudaRuntime final : public Runtime {
 public:
  CudaRuntime(int device, int group_size) : device_(device) {
    constexpr std::uint32_t kTile = kThreads * kVectorBytes;
    const std::uint32_t lane = kAllLanesBytes / (kMaxBlocks * 2 * group_size) / kTile * kTile;
    geometry_ = {kMaxBlocks, kThreads, kTile, lane, kOneShotBytes};
    try {
      allocate(memory_bytes(geometry_, group_size));
    } catch (const std::runtime_error&) {
      free_quietly();
      throw;
    }
  }

  Geometry geometry() const override { return geometry_; }
  Header* memory() const override { return memory_; }
  Mailbox* mailbox() const override { return mailbox_; }

  std::string handle() override {
    cudaIpcMemHandle_t handle;
    FUNCOL_CALL(cudaSetDevice, device_);
    FUNCOL_CALL(cudaIpcGetMemHandle, &handle, memory_);
    return std::string(handle.reserved, sizeof handle);
  }

  Header* open(const std::string& bytes) override {
    cudaIpcMemHandle_t handle;
    if (bytes.size() != sizeof handle) throw std::runtime_error("a peer's handle is not CUDA's");
    std::memcpy(&handle, bytes.data(), sizeof handle);
    void* memory;
    FUNCOL_CALL(cudaSetDevice, device_);
    FUNCOL_CALL(cudaIpcOpenMemHandle, &memory, handle, cudaIpcMemLazyEnablePeerAccess);
    peers_.push_back(memory);
    return static_cast<Header*>(memory);
  }

  void launch(const Job& job, void* raw_stream) override {
    const auto stream = static_cast<cudaStream_t>(raw_stream);
    cudaStreamCaptureStatus status;
    unsigned long long capture = 0;
    FUNCOL_CALL(cudaSetDevice, device_);
    FUNCOL_CALL(cudaStreamGetCaptureInfo, stream, &status, &capture);
    // A graph may depend only on its own capture, so captured launches are ordered apart.
    const bool is_captured = status != cudaStreamCaptureStatusNone;
    if (!is_captured) capture = 0;
    Launch& last = latest_[is_captured];
    if (last.happened && last.capture == capture && last.stream != stream) {
      FUNCOL_CALL(cudaStreamWaitEvent, stream, last.end, 0);
    }
    void* arguments[] = {const_cast<Job*>(&job)};
    FUNCOL_CALL(cudaLaunchKernel, funcol_collective, job.busy_blocks, kThreads, arguments, 0,
                stream);
    FUNCOL_CALL(cudaEventRecord, last.end, stream);
    last = {last.end, stream, capture, true};
  }

  void synchronize() override {
    FUNCOL_CALL(cudaSetDevice, device_);
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

  void close_peers() override {
    FUNCOL_CALL(cudaSetDevice, device_);
    while (!peers_.empty()) {
      void* memory = peers_.back();
      peers_.pop_back();
      FUNCOL_CALL(cudaIpcCloseMemHandle, memory);
    }
  }

  void free() override {
    FUNCOL_CALL(cudaSetDevice, device_);
    free_quietly();
  }

 private:
  struct Launch {
    cudaEvent_t end;
    cudaStream_t stream;
    unsigned long long capture;
    bool happened;
  };

  void allocate(std::size_t bytes) {
    FUNCOL_CALL(cudaSetDevice, device_);
    // Loads the kernel now. Loading can wait for running kernels, and fails on an older chip.
    cudaFuncAttributes attributes;
    FUNCOL_CALL(cudaFuncGetAttributes, &attributes, funcol_collective);
    // A handle shares a whole block of 2 MiB, which must hold nothing else.
    constexpr std::size_t kBlock = 2 << 20;
    FUNCOL_CALL(cudaMalloc, &memory_, (bytes + kBlock - 1) / kBlock * kBlock);
    FUNCOL_CALL(cudaMemset, memory_, 0, bytes);
    // With unified addressing, the device reaches it at the host's address.
    FUNCOL_CALL(cudaHostAlloc, &mailbox_, sizeof(Mailbox), cudaHostAllocMapped);
    *mailbox_ = {};
    for (Launch& launch : latest_) {
      FUNCOL_CALL(cudaEventCreateWithFlags, &launch.end, cudaEventDisableTiming);
    }
    synchronize();
  }

  void free_quietly() {
    if (memory_ != nullptr) cudaFree(memory_);
    if (mailbox_ != nullptr) cudaFreeHost(mailbox_);
    for (Launch& launch : latest_) {
      if (launch.end != nullptr) cudaEventDestroy(launch.end);
      launch = {};
    }
    memory_ = nullptr;
    mailbox_ = nullptr;
  }

  const int device_;
  Geometry geometry_{};
  Header* memory_ = nullptr;
  Mailbox* mailbox_ = nullptr;
  std::vector<void*> peers_;
  Launch latest_[2] = {};
};

}  // namespace

std::unique_ptr<Runtime> make_runtime(int device, int group_size) {
  return std::make_unique<CudaRuntime>(device, group_size);
}

std::string describe_build() {
  std::string text = "CUDA " + std::to_string(__CUDACC_VER_MAJOR__) + "." +
                     std::to_string(__CUDACC_VER_MINOR__) + ", for";
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    text += " sm_" + std::to_string(architecture / 10);
  }
  return text;
}

}  // namespace funcol::cuda
