// Running a CPU kernel on device tensors.

using Visit = std::function<Tensor(const Tensor&)>;

// The value with each tensor in it, at any depth of lists, replaced by `visit`'s answer.
IValue mapped(const IValue& value, const Visit& visit) {
  if (value.isTensor()) return value.toTensor().defined() ? visit(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, mapped(list.get(i), visit));
  return list;
}

Tensor laid_out_like(const Tensor& t, c10::Storage storage) {
  auto key = storage.device_type() == kCPU ? DispatchKey::CPU : DispatchKey::CUDA;
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), t.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  made._set_conj(t.is_conj());
  made._set_neg(t.is_neg());
  return made;
}

thread_local int kernel_depth = 0;

// Lends CPU tensors that share the memory of device tensors, and takes the results back.
class Twins {
  std::vector<std::pair<Tensor, Tensor>> tensors;               // device, host
  std::vector<std::pair<c10::Storage, c10::Storage>> storages;  // device, host
  c10::impl::ExcludeDispatchKeyGuard plain{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset};

  c10::Storage lend(const c10::Storage& own) {
    for (auto& [device, host] : storages)
      if (device.is_alias_of(own)) return host;
    c10::DataPtr borrowed(const_cast<void*>(own.data()), kCPU);
    storages.emplace_back(
        own, c10::Storage({}, own.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true));
    return storages.back().second;
  }
  c10::Storage take(const c10::Storage& lent) {
    auto found = std::find_if(storages.begin(), storages.end(),
                              [&](auto& s) { return s.second.is_alias_of(lent); });
    if (found == storages.end())
      found = storages.emplace(found, c10::Storage({}, 0, &device_memory, true), lent);
    auto& own = found->first;
    if (own.nbytes() != lent.nbytes()) {  // new, or grown by the kernel
      own.set_data_ptr_noswap(device_memory.clone(lent.data(), lent.nbytes()));
      own.set_nbytes(lent.nbytes());
    }
    return own;
  }

 public:
  Twins() { kernel_depth++; }
  ~Twins() { kernel_depth--; }
  Tensor lend(const Tensor& t) {
    if (!t.is_cuda()) return t;
    for (auto& [device, host] : tensors)
      if (device.is_same(t)) return host;
    TORCH_CHECK(
        !t.numel() || end_of(t) <= int64_t(t.storage().nbytes()),
        "CUDA error: an illegal memory access was encountered (the tensor's storage was freed)");
    return tensors.emplace_back(t, laid_out_like(t, lend(t.storage()))).second;
  }
  Tensor take(const Tensor& t) {
    TORCH_CHECK_NOT_IMPLEMENTED(t.layout() == c10::kStrided, "The simulated GPU has no sparse tensors");
    c10::Storage storage = take(t.storage());
    for (auto& [device, host] : tensors) {
      if (!host.is_same(t)) continue;
      if (device.sizes() != t.sizes() || device.strides() != t.strides())  // a resized `out=`
        device.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(),
                                                            t.storage_offset());
      return device;
    }
    return laid_out_like(t, storage);
  }
};

bool is_written(const c10::Argument& a) { return a.alias_info() && a.alias_info()->isWrite(); }
bool named(const OperatorHandle& op, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), op.schema().name()) != names.end();
}
// Views and the like, which touch no values and whose CPU kernels work on any device.
bool is_metadata(const OperatorHandle& op) {
  auto& arguments = op.schema().arguments();
  return named(op, {"aten::set_", "aten::resize_", "aten::is_set_to"}) ||
         (!arguments.empty() && arguments[0].alias_info() && !is_written(arguments[0]));
}

// The one device of an op's arguments. The CPU may supply single numbers, indices and lengths.
Device common_device(const OperatorHandle& op, c10::ArrayRef<IValue> values) {
  std::optional<Device> device;
  for (size_t i = 0; i < values.size(); i++) {
    auto& argument = op.schema().arguments()[i];
    bool anywhere = argument.name() == "indices" && values[i].isList();
    anywhere |= argument.name() == "input_lengths" || argument.name() == "target_lengths";
    if (values[i].isDevice() && !device) device = resolved(values[i].toDevice());
    mapped(values[i], [&](const Tensor& t) {
      if (t.is_cpu() && !is_written(argument) && (anywhere || (!t.dim() && !values[i].isList())))
        return t;
      TORCH_CHECK(!device || *device == t.device(),
                  "Expected all tensors to be on the same device, but found ",
                  "at least two devices, ", *device, " and ", t.device(), "! (", op.operator_name(),
                  ")");
      device = t.device();
      return t;
    });
  }
  TORCH_CHECK(device && device->is_cuda(), "Expected all tensors to be on the same device (",
              op.operator_name(), ")");
  return *device;
}

void run_op(const OperatorHandle& op, Stack* stack) {
  const c10::DispatchKeySet cpu(DispatchKey::CPU);
  auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  Stack given(stack->begin() + first, stack->end());
  if (is_metadata(op)) {
    c10::DeviceGuard on(given[0].toTensor().device());
    return op.redispatchBoxed(cpu, stack);
  }
  Device device = common_device(op, given);
  c10::DeviceGuard on(device);
  Twins twins;
  at::Generator generator = default_generator(device);
  // The host has to wait for a value, or for a shape that depends on values. Of `index`, only masks
  // do.
  bool indexes = named(op, {"aten::index"});
  bool blocks = op.hasTag(at::Tag::data_dependent_output) ||
                (op.hasTag(at::Tag::dynamic_output_shape) && !indexes);
  for (size_t i = 0; i < given.size(); i++) {
    IValue& value = (*stack)[first + i];
    if (value.isDevice()) value = Device(kCPU);
    if (value.isGenerator()) {
      generator = std::exchange(value, IValue()).toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
    }
    value = mapped(value, [&](const Tensor& t) {
      blocks |= indexes && i && t.scalar_type() == at::kBool;
      return twins.lend(t);
    });
  }
  {
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    op.redispatchBoxed(cpu, stack);
  }
  std::string spans;
  for (size_t i = 0; i < given.size(); i++)
    mapped(given[i], [&](const Tensor& t) {
      if (t.is_cuda() && is_written(arguments[i])) twins.take(twins.lend(t));
      if (t.is_cuda()) spans += span(t, is_written(arguments[i]));
      return t;
    });
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i] = mapped((*stack)[i], [&](const Tensor& t) {
      Tensor result = twins.take(t);
      spans += span(result, true);
      return result;
    });
  if (!named(op, {"aten::empty", "aten::empty_strided"}))
    tell("op", op.schema().name(), label(current_stream(device)), spans);
  if (blocks) host_waits_for(current_stream(device));
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_same(from) || !to.numel()) return to;
  {
    Twins twins;
    twins.lend(to).copy_(twins.lend(from));
  }
  Stream stream = current_stream(from.is_cuda() ? from.device() : to.device());
  const Tensor& host = to.is_cpu() ? to : from;
  tell("op", "aten::copy_", label(stream), span(from, false), span(to, true));
  if (host.is_cuda()) return to;
  // Only pinned memory is read or written behind the host's back. A pageable source is staged
  // before the call returns; the observer does not follow pageable memory.
  if (!non_blocking || (to.is_cpu() && !(is_pinned(to) && to.is_non_overlapping_and_dense())))
    host_waits_for(stream);
  return to;
}

// Sees every op of the process, for the host's own reads and writes of pinned memory.
std::unique_ptr<at::ObserverContext> note_host_op(const at::RecordFunction& call) {
  auto name = kernel_depth ? std::nullopt : call.operator_name();
  auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || is_metadata(*op) ||
      !(op->hasKernelForDispatchKey(DispatchKey::CPU) || named(*op, {"aten::copy_"})))
    return {};
  std::string spans;
  bool on_device = false;
  for (size_t i = 0; i < call.inputs().size(); i++)
    mapped(call.inputs()[i], [&](const Tensor& t) {
      if (is_pinned(t)) spans += span(t, is_written(op->schema().arguments()[i]));
      on_device |= t.is_cuda();
      return t;
    });
  if (!on_device && !spans.empty()) tell("op", name->name, "host", spans);
  return {};
}
