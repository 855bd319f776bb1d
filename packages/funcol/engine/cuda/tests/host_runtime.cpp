// A stand-in for CUDA, so that funcol's tests run the binding and the transport with no GPU.
//
// Device memory is an anonymous file, and its handle is its path under /proc. Stream 0 runs a job
// before it returns, since nothing keeps a freed CPU tensor intact. Other streams return at once.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <stdexcept>

#include "emulator.h"
#include "runtime.h"

namespace funcol::cuda {
namespace {

// Small enough that modest tensors take several blocks, several rounds and two shots.
constexpr Geometry kGeometry{2, 2, 64, 32 << 10, 1 << 10};

class HostRuntime final : public Runtime {
 public:
  explicit HostRuntime(int group_size)
      : bytes_(memory_bytes(kGeometry, group_size)), file_(memfd_create("gpu", MFD_CLOEXEC)) {
    if (ftruncate(file_, bytes_) != 0) throw std::runtime_error("out of memory");
    memory_ = map(file_);
  }

  Geometry geometry() const override { return kGeometry; }
  Header* memory() const override { return memory_; }
  Mailbox* mailbox() const override { return mailbox_.get(); }

  std::string handle() override {
    return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_);
  }

  Header* open(const std::string& handle) override {
    const int file = ::open(handle.c_str(), O_RDWR | O_CLOEXEC);
    peers_.push_back(map(file));
    close(file);
    return peers_.back();
  }

  void launch(const Job& job, void* stream) override {
    latest_ = std::async(std::launch::async, [job, earlier = std::move(latest_)]() mutable {
      if (earlier.valid()) earlier.get();
      emulate(job);
    });
    if (stream == nullptr) synchronize();
  }

  void synchronize() override {
    if (latest_.valid()) latest_.get();
  }

  void close_peers() override {
    for (Header* peer : peers_) munmap(peer, bytes_);
    peers_.clear();
  }

  void free() override {
    munmap(memory_, bytes_);
    close(file_);
  }

 private:
  Header* map(int file) const {
    void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) throw std::runtime_error("the memory cannot be mapped");
    return static_cast<Header*>(memory);
  }

  const std::size_t bytes_;
  const int file_;
  Header* memory_ = nullptr;
  const std::unique_ptr<Mailbox> mailbox_ = std::make_unique<Mailbox>();
  std::vector<Header*> peers_;
  std::future<void> latest_;
};

}  // namespace

std::unique_ptr<Runtime> make_runtime(int, int group_size) {
  return std::make_unique<HostRuntime>(group_size);
}

std::string describe_build() { return "emulated on the host"; }

}  // namespace funcol::cuda
