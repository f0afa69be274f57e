// Simulated CUDA devices for the CPU build of torch.
//
// A "cuda" tensor lives in host memory. Each op runs at once, by its CPU kernel, on CPU twins of
// its arguments. Streams and events therefore order nothing here: they are only described to an
// observer (races.py), which works out what a real GPU could have run in another order.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace {
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::OperatorHandle;
using c10::Stream, c10::kCPU, c10::kCUDA, torch::jit::Stack;

// One translation unit, since torch's headers are slow to compile. Each part uses those above it.
#include "streams.h"
#include "observer.h"
#include "memory.h"
#include "random.h"
#include "device.h"
#include "kernels.h"
#include "collectives.h"
}  // namespace

// torch looks for the hooks once, so this library must be loaded before `import torch` ends.
namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks);
}
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, IdleTimer);
}

// ---- What devices.py calls, through ctypes. ----

extern "C" void simulated_install() {
  using torch::CppFunction, torch::Library;
  c10::SetAllocator(kCUDA, &device_memory);
  auto& aten = *new Library(Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& c10d = *new Library(Library::IMPL, "c10d", DispatchKey::BackendSelect, __FILE__, __LINE__);
  aten.impl("copy_", copy);
  aten.impl("set_", [](Tensor& t) -> Tensor& { return t.set_(at::empty({0}, t.options())); });
  aten.impl("record_stream",
            [](Tensor& t, Stream s) { device_memory.recordStream(t.storage().data_ptr(), s); });
  for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    bool has_own = op->hasKernelForDispatchKey(DispatchKey::CUDA);
    if (name.getNamespace() == "aten" && !has_own)
      aten.impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<run_op>());
    if (name.getNamespace() == "c10d" && has_own && !op->schema().returns().empty())
      c10d.impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<run_collective>());
  }
}

extern "C" void simulated_observe(int (*listener)(const char*)) {
  static at::CallbackHandle handle = 0;
  if (handle) at::removeCallback(std::exchange(handle, 0));
  if (listener)
    handle = at::addGlobalCallback(at::RecordFunctionCallback(note_host_op)
                                       .needsInputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
  observer = listener;
}

extern "C" void simulated_resize(c10::StorageImpl* storage, size_t size) {
  c10::DeviceGuard on(storage->device());
  c10::DataPtr fresh = device_memory.allocate(size);
  if (size_t kept = std::min(size, storage->nbytes())) memcpy(fresh.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(size);
}

extern "C" void simulated_make_default(c10::GeneratorImpl* generator) {
  default_generators[generator->device().index()] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

extern "C" void simulated_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

extern "C" int simulated_device_count() { return device_count(); }
