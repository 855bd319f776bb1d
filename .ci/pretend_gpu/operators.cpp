// Every ATen operator on the devices: CUDA's checks, and then the CPU's kernel on the same memory.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "device.h"

namespace pretend_gpu {
namespace {

using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::IValue;
using Names = std::set<std::string_view>;

// The CPU's kernels of these work on any storage, as those of views do.
const Names kDeviceBlind{"resize_", "set_", "is_set_to"};
// Composites that would call a CUDA kernel without asking the dispatcher, or one that the CPU lacks.
const Names kRunWhole{"copy_", "convolution", "convolution_backward"};
// CUDA's kernels of these take some operands from the host.
const Names kTakeHostTensors{"copy_",     "index",      "_index_put_impl_",
                             "_ctc_loss", "bernoulli_", "_ctc_loss_backward"};
// The host waits for the results of these, or for their sizes.
const Names kReadByHost{"_local_scalar_dense", "equal",    "nonzero",    "masked_select",
                        "_unique",             "_unique2", "unique_dim", "unique_consecutive",
                        "bincount"};

std::string_view name_of(const c10::FunctionSchema& schema) {
  return std::string_view(schema.name()).substr(std::strlen("aten::"));
}

// Replaces each tensor of an argument or a result. A list is the caller's, so it is copied.
void replace_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& replacement) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = replacement(value.toTensor());
  } else if (value.isList()) {
    auto items = value.toList().copy();
    for (std::size_t index = 0; index < items.size(); ++index) {
      IValue item = items.get(index);
      replace_tensors(item, replacement);
      items.set(index, item);
    }
    value = items;
  }
}

Tensor over(const c10::Storage& storage, const Tensor& model) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  if (model._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// CPU tensors that stand for a call's operands. The operands themselves stay as they are, since
// other threads may be using them.
class Twins {
 public:
  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensors_.emplace_back(tensor, tensor).on_host;
    for (const auto& pair : tensors_) {
      if (pair.original.is_same(tensor)) return pair.on_host;
    }
    return tensors_.emplace_back(tensor, over(to_host(tensor.storage()), tensor)).on_host;
  }

  // Gives the operands what the kernel did to their twins' sizes and memory.
  void carry_back() {
    for (const auto& [original, on_host] : storages_) {
      if (original.data() == on_host.data()) continue;
      original.set_data_ptr_noswap(std::move(adopt(on_host, original.device()).mutable_data_ptr()));
      original.set_nbytes(on_host.nbytes());
    }
    for (const auto& [original, on_host] : tensors_) {
      if (original.sizes() == on_host.sizes() && original.strides() == on_host.strides()) continue;
      original.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides());
    }
  }

  Tensor to_device(const Tensor& result, Device device) {
    for (const auto& pair : tensors_) {
      if (pair.on_host.is_same(result)) return pair.original;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided && !result.is_quantized(),
                                "The pretend GPU has only dense tensors.");
    for (const auto& pair : storages_) {
      if (pair.on_host.is_alias_of(result.storage())) return over(pair.original, result);
    }
    storages_.emplace_back(adopt(result.storage(), device), result.storage());
    return over(storages_.back().original, result);
  }

 private:
  template <class T>
  struct Pair {
    Pair(T original, T on_host) : original(std::move(original)), on_host(std::move(on_host)) {}
    T original, on_host;
  };

  c10::Storage to_host(const c10::Storage& storage) {
    for (const auto& pair : storages_) {
      if (pair.original.is_alias_of(storage)) return pair.on_host;
    }
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), c10::kCPU);
    const c10::Storage on_host(c10::Storage::use_byte_size_t(), storage.nbytes(),
                               std::move(borrowed), c10::GetCPUAllocator(), storage.resizable());
    return storages_.emplace_back(storage, on_host).on_host;
  }

  std::vector<Pair<Tensor>> tensors_;
  std::vector<Pair<c10::Storage>> storages_;
};

struct Operand {
  Tensor tensor;
  bool is_written;
};

Device common_device(std::string_view name, const std::vector<Operand>& operands) {
  const auto first = std::find_if(operands.begin(), operands.end(),
                                  [](const Operand& operand) { return operand.tensor.is_cuda(); });
  if (first == operands.end()) return current_device();
  const Device device = first->tensor.device();
  for (const auto& [tensor, is_written] : operands) {
    const bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !is_written;
    const bool is_taken = name == "copy_" || (kTakeHostTensors.count(name) && tensor.is_cpu() &&
                                              first == operands.begin());
    TORCH_CHECK(tensor.device() == device || is_number || is_taken,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device, " and ", tensor.device(), "! (in ", name, ")");
  }
  return device;
}

bool makes_host_wait(std::string_view name, const std::vector<Operand>& operands,
                     const IValue& last_argument) {
  if (name == "copy_") {
    const Tensor &target = operands[0].tensor, &source = operands[1].tensor;
    if (target.is_cpu() == source.is_cpu() || target.numel() == 0) return false;
    const bool is_non_blocking = last_argument.toBool();
    return !is_non_blocking || (target.is_cpu() && !is_pinned(target.const_data_ptr()));
  }
  if (name == "index" || name == "_index_put_impl_") {
    // A mask is counted first, and an index on the host is copied.
    return std::any_of(operands.begin() + 1, operands.end() - (name != "index"), [](const auto& at) {
      return at.tensor.is_cpu() || at.tensor.scalar_type() == c10::kBool;
    });
  }
  return kReadByHost.count(name) || (name == "repeat_interleave" && last_argument.isNone());
}

void run_unchanged(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void run_on_twins(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& schema = op.schema();
  const std::string_view name = name_of(schema);
  IValue* const arguments = stack->data() + stack->size() - schema.arguments().size();

  Twins twins;
  std::vector<Operand> operands;
  std::optional<Device> asked;
  IValue* generator = nullptr;
  for (std::size_t index = 0; index < schema.arguments().size(); ++index) {
    const auto& parameter = schema.arguments()[index];
    IValue& value = arguments[index];
    replace_tensors(value, [&](const Tensor& tensor) {
      operands.push_back({tensor, parameter.alias_info() && parameter.alias_info()->isWrite()});
      return twins.to_host(tensor);
    });
    if (parameter.name() == "generator") generator = &value;
    if (value.isDevice()) asked = std::exchange(value, Device(c10::kCPU)).toDevice();
  }
  Device device = common_device(name, operands);
  if (asked) device = c10::DeviceGuard(asked->is_cuda() ? *asked : device).current_device();
  if (makes_host_wait(name, operands, stack->back())) note_synchronization();
  std::optional<Draws> draws;
  if (generator) {
    *generator = draws.emplace(generator->toOptional<at::Generator>(), device).on_host();
  }

  {
    // What a kernel calls is its own affair.
    const c10::impl::ExcludeDispatchKeyGuard hidden(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                    c10::autocast_dispatch_keyset | c10::python_ks);
    run_unchanged(op, stack);
  }
  twins.carry_back();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    replace_tensors(*result, [&](const Tensor& tensor) { return twins.to_device(tensor, device); });
  }
}

// The values of `torch.nn.attention.SDPBackend`.
enum Attention { kMath, kFlash, kEfficient, kCudnn };

// The first enabled kernel that takes the operands, by the main conditions of CUDA's.
std::int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                              const std::optional<Tensor>& mask, double, bool is_causal,
                              std::optional<double>, bool) {
  const auto& settings = at::globalContext();
  const auto is_dense = [](const Tensor& x) {
    return x.dim() == 4 && x.sym_size(2) != 0 && x.sym_stride(3) == 1;
  };
  const bool has_mask = mask && mask->defined();
  const bool is_half = query.element_size() == 2;
  if (is_dense(query) && is_dense(key) && is_dense(value) && query.scalar_type() != at::kDouble &&
      query.sym_size(0) == key.sym_size(0) && query.sym_size(0) == value.sym_size(0) &&
      (!has_mask || mask->sym_stride(-1) == 1)) {
    const bool is_square = !is_causal || query.sym_size(2) == key.sym_size(2);
    const bool is_alike = query.sym_size(3) == value.sym_size(3);
    if (settings.userEnabledFlashSDP() && is_half && !has_mask && is_square && is_alike) return kFlash;
    if (settings.userEnabledMemEfficientSDP() && query.sym_size(1) == key.sym_size(1)) return kEfficient;
    if (settings.userEnabledCuDNNSDP() && is_half) return kCudnn;
  }
  TORCH_CHECK(settings.userEnabledMathSDP(), "No available kernel. Aborting execution.");
  return kMath;
}

bool is_view(const c10::FunctionSchema& schema) {
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias && !alias->isWrite();
}

}  // namespace

extern "C" void install_operators() {
  // A CUDA build has kernels of its own, and PyTorch would warn that these replace them.
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);

  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& full_name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(full_name);
    if (!op || full_name.getNamespace() != "aten") continue;
    const std::string_view name = name_of(op->schema());
    const bool is_whole = kRunWhole.count(name) && full_name.overload_name.empty();
    const bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU) || is_whole;
    if (!has_kernel && !op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    const bool needs_twins = has_kernel && !is_view(op->schema()) && !kDeviceBlind.count(name);
    library.impl(c10::toString(full_name).c_str(),
                 needs_twins ? torch::CppFunction::makeFromBoxedFunction<&run_on_twins>()
                             : torch::CppFunction::makeFromBoxedFunction<&run_unchanged>());
  }
  library.impl("_fused_sdp_choice", &choose_attention);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
}

}  // namespace pretend_gpu
