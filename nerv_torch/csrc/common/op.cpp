#include "common/op.h"

#include <torch/csrc/stable/stableivalue_conversions.h>
#include <torch/csrc/stable/tensor.h>

namespace nerv {

#ifdef __CUDACC__

cudaStream_t current_stream() {
  void* stream = nullptr;
  NERV_CHECK(aoti_torch_get_current_cuda_stream(current_gpu().index, &stream) == 0, "torch has no current stream");
  return static_cast<cudaStream_t>(stream);
}

#endif

namespace boxing {

using torch::stable::detail::to;

void unbox(StableIValue boxed, Tensor& value) { value = Tensor(to<AtenTensorHandle>(boxed)); }

void unbox(StableIValue boxed, OptionalTensor& value) {
  const auto handle = to<std::optional<AtenTensorHandle>>(boxed);
  if (handle) static_cast<Tensor&>(value) = Tensor(*handle);
}

void unbox(StableIValue boxed, TensorList& value) {
  const auto handles = to<std::vector<std::optional<AtenTensorHandle>>>(boxed);
  value.resize(handles.size());
  for (size_t i = 0; i < handles.size(); ++i) {
    if (handles[i]) static_cast<Tensor&>(value[i]) = Tensor(*handles[i]);
  }
}

void unbox(StableIValue boxed, std::vector<int64_t>& value) { value = to<std::vector<int64_t>>(boxed); }

Call::Call(const char* op, size_t declared, size_t taken) {
  current_op() = op;
  NERV_CHECK(declared == taken, "the schema has ", declared, " arguments and the kernel ", taken);
}

Call::~Call() {
  if (device_guard_) aoti_torch_delete_device_guard(static_cast<DeviceGuardHandle>(device_guard_));
}

void Call::admit(const Tensor& tensor) {
  if (!tensor) return;
  if (!first_) first_ = &tensor;
  const auto place = [](const Tensor& t) { return t.device() < 0 ? "cpu" : "cuda:" + std::to_string(t.device()); };
  NERV_CHECK(tensor.device() == first_->device(), "expected one device, got ", *first_, " on ", place(*first_).c_str(),
             " and ", tensor, " on ", place(tensor).c_str());
}

#ifdef __CUDACC__

constexpr char kDispatchKey[] = "CUDA";

void Call::start() {
  if (first_->device() != current_gpu().index) {
    DeviceGuardHandle guard = nullptr;
    aoti_torch_create_device_guard(first_->device(), &guard);
    device_guard_ = guard;
  }
  raise_pending_fault();
}

void Call::finish() { check_cuda(cudaGetLastError()); }

#else

constexpr char kDispatchKey[] = "CPU";

void Call::start() {}

void Call::finish() { raise_pending_fault(); }

#endif

bool enrol(const char* name, void (*boxed)(StableIValue*, uint64_t, uint64_t)) {
  static const TorchLibraryHandle library = [] {
    TorchLibraryHandle made = nullptr;
    aoti_torch_library_init_impl("nerv", kDispatchKey, __FILE__, __LINE__, &made);
    return made;
  }();
  return torch_library_impl(library, name, boxed, TORCH_ABI_VERSION) == 0;
}

}  // namespace boxing
}  // namespace nerv
