// The devices as PyTorch's core sees them: memory, streams, generators, and the current one.

#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <mutex>
#include <random>

namespace pretend_gpu {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

DeviceIndex device_count = 0;
thread_local DeviceIndex current_index = 0;

// These are never destroyed, since tensors may outlive the library's statics.
auto& default_generators = *new std::vector<at::Generator>;
auto& pinned_ranges = *new std::map<const char*, std::size_t>;
auto& accounting = *new std::mutex;
std::int64_t allocated_bytes = 0, peak_bytes = 0;  // Of all this process's devices.

enum SyncMode { kIgnore, kWarn, kThrow };
std::atomic<int> sync_mode = kIgnore;
thread_local bool is_in_kernel = false;

DeviceIndex resolved(DeviceIndex index) {
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return index < 0 ? current_index : index;
}

// Host memory that counts as a device's, or as pinned.
struct Block {
  c10::Storage memory;
  const std::size_t bytes;
  const bool is_pinned;

  static c10::DataPtr over(const c10::Storage& memory, Device device) {
    auto* block = new Block{memory, memory.nbytes(), device.is_cpu()};
    const std::lock_guard lock(accounting);
    if (block->is_pinned) {
      pinned_ranges[static_cast<const char*>(memory.data())] = block->bytes;
    } else {
      allocated_bytes += block->bytes;
      peak_bytes = std::max(peak_bytes, allocated_bytes);
    }
    return {const_cast<void*>(memory.data()), block, &release, device};
  }

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    const std::lock_guard lock(accounting);
    if (block->is_pinned) {
      pinned_ranges.erase(static_cast<const char*>(block->memory.data()));
    } else {
      allocated_bytes -= block->bytes;
    }
  }
};

struct Allocator final : c10::Allocator {
  explicit Allocator(bool pins) : pins_(pins) {}

  c10::DataPtr allocate(std::size_t bytes) override {
    const c10::Storage memory(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
    return Block::over(memory, pins_ ? Device(c10::kCPU) : current_device());
  }
  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  const bool pins_;
};

auto& device_allocator = *new Allocator(false);
auto& pinned_allocator = *new Allocator(true);

// A device has one stream, and a kernel has finished when its launch returns.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  struct Event {
    bool is_known_done = false;
  };

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }

  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { current_index = resolved(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_index, resolved(device.index()))};
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, {c10::kCUDA, resolved(device.index())});
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return getStream(stream.device()); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { note_synchronization(); }
  void synchronizeDevice(DeviceIndex) const override { note_synchronization(); }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override {
    if (event) static_cast<Event*>(event)->is_known_done = true;
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event && !static_cast<Event*>(event)->is_known_done) note_synchronization();
  }
};

// Like CUDA's, its state is a seed and an offset, which several generators can share.
struct Generator final : c10::GeneratorImpl {
  struct State {
    std::uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state = std::make_shared<State>();

  explicit Generator(DeviceIndex index)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  std::uint64_t current_seed() const override { return state->seed; }
  void set_current_seed(std::uint64_t seed) override { *state = {seed, 0}; }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }

  std::uint64_t get_offset() const override { return state->offset; }
  void set_offset(std::uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const auto bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(state.get(), bytes.data(), sizeof(State));
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state = dynamic_cast<Generator&>(*other).state;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto sharing = c10::make_intrusive<Generator>(device().index());
    sharing->state = state;
    return sharing;
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    *copy->state = *state;
    return copy;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return device_count; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(DeviceIndex index) const override { current_index = resolved(index); }
  void deviceSynchronize(DeviceIndex) const override { note_synchronization(); }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(resolved(index));
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }

  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  std::string showConfig() const override { return "  - Pretend GPUs\n"; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

}  // namespace

Device current_device() { return {c10::kCUDA, current_index}; }

c10::Storage adopt(const c10::Storage& on_host, Device device) {
  return {c10::Storage::use_byte_size_t(), on_host.nbytes(), Block::over(on_host, device),
          &device_allocator, /*resizable=*/true};
}

bool is_pinned(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const std::lock_guard lock(accounting);
  auto range = pinned_ranges.upper_bound(byte);
  return range != pinned_ranges.begin() && (--range, byte < range->first + range->second);
}

Draws::Draws(const std::optional<at::Generator>& given, Device device)
    : on_device_(given ? *given : default_generators.at(device.index())) {
  TORCH_CHECK(on_device_.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  const std::uint64_t seed = on_device_.current_seed(), offset = on_device_.get_offset();
  // A CPU generator uses 32 bits of its seed.
  std::uint32_t mixed;
  std::seed_seq{seed, seed >> 32, offset, offset >> 32}.generate(&mixed, &mixed + 1);
  on_host_ = at::detail::createCPUGenerator(mixed);
}

Draws::~Draws() {
  const bool has_drawn = on_host_.get<at::CPUGeneratorImpl>()->engine().data().next_ != 0;
  if (has_drawn) on_device_.set_offset(on_device_.get_offset() + 4);
}

void note_synchronization() {
  if (is_in_kernel) return;
  TORCH_CHECK(sync_mode != kThrow, "called a synchronizing CUDA operation");
  if (sync_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation");
}

extern "C" {

void install_devices(int count) {
  device_count = count;
  // PyTorch has made its one hooks object by now, and has no way to take another.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator, /*priority=*/255);
}

void add_default_generator(c10::GeneratorImpl* generator) {
  default_generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int get_device() { return current_index; }
int exchange_device(int index) { return std::exchange(current_index, index); }

int get_sync_mode() { return sync_mode; }
void set_sync_mode(int mode) { sync_mode = mode; }
// What a kernel that is written in Python reads, a real one would read on the device.
bool exchange_in_kernel(bool value) { return std::exchange(is_in_kernel, value); }

void read_memory(std::int64_t* now_and_peak, bool resets_peak) {
  const std::lock_guard lock(accounting);
  if (resets_peak) peak_bytes = allocated_bytes;
  now_and_peak[0] = allocated_bytes;
  now_and_peak[1] = peak_bytes;
}
}

}  // namespace pretend_gpu
