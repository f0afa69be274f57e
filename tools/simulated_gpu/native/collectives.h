// Collectives: gloo moves the bytes, and the observer is told NCCL's order.

struct Work final : c10d::Work {
  c10::intrusive_ptr<c10d::Work> pending;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  std::vector<Tensor> tensors, kept;
  c10::Event done{kCUDA};
  bool isCompleted() override { return !pending || pending->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    if (pending) std::exchange(pending, {})->wait(timeout);
    done.block(current_stream({kCUDA, done.device_index()}));  // the stream waits, not the host
    kept.clear();
    return true;
  }
  std::vector<Tensor> result() override { return tensors; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

// Each group has a stream of its own.
Stream stream_of_group(const IValue& group, Device device) {
  return stream_on(device, int64_t(group.toObjectRef().getSlot(0).toCapsule().get()));
}

// NCCL gathers pieces of unequal sizes, and gloo does not: so it is given padded copies.
struct Padding {
  int64_t longest = 0;
  std::vector<std::pair<Tensor, Tensor>> outputs;  // the twin, and its padded copy
  Tensor pad(const Tensor& twin, bool written) {
    Tensor padded = at::empty({longest}, twin.options());
    padded.narrow(0, 0, twin.numel()).copy_(twin.reshape(-1));
    if (written) outputs.emplace_back(twin, padded);
    return padded;
  }
  void copy_back() {
    for (auto& [twin, padded] : outputs)
      twin.copy_(padded.narrow(0, 0, twin.numel()).view_as(twin));
  }
};

void run_collective(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() != DispatchKey::CUDA) return op.redispatchBoxed(keys, stack);
  auto& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  Stack given(stack->begin() + first, stack->end());
  Device device = common_device(op, given);
  auto async_at = schema.argumentIndexWithName("async_op");
  bool async = !async_at || given[*async_at].toBool();
  Stream own = stream_of_group(given[*schema.argumentIndexWithName("process_group")], device);
  auto work = c10::make_intrusive<Work>();
  std::string spans;
  {
    Twins twins;
    Padding padding;
    if (named(op, {"c10d::allgather_"}))
      for (const Tensor& t : given[0].toListRef()[0].toTensorVector())
        padding.longest = std::max(padding.longest, t.numel());
    for (size_t i = 0; i < given.size(); i++)
      (*stack)[first + i] = mapped(given[i], [&](const Tensor& t) {
        bool written = i == 0 && !named(op, {"c10d::send"});  // the outputs always come first
        spans += span(t, written);
        (written ? work->tensors : work->kept).push_back(t);
        if (async) device_memory.recordStream(t.storage().data_ptr(), own);
        if (padding.longest) return padding.pad(twins.lend(t), written);
        // NCCL ignores the shapes of these two, and gloo does not.
        bool flat = named(op, {"c10d::_allgather_base_", "c10d::_reduce_scatter_base_"});
        return flat ? twins.lend(t).view(-1) : twins.lend(t);
      });
    op.redispatchBoxed(keys, stack);
    work->pending = stack->back().toCustomClass<c10d::Work>();
    // Both sides may send before either receives. All else is finished here and now.
    if (async_at && work->pending) std::exchange(work->pending, {})->wait();
    padding.copy_back();
  }
  tell("join", label(current_stream(device)), label(own));
  tell("op", schema.name(), label(own), spans);
  work->done.record(own);
  if (async) {
    c10::StreamGuard on(own);
    work->future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
    work->future->markCompleted(work->tensors);
  } else {
    work->wait();
  }
  if (named(op, {"c10d::barrier"})) own.synchronize();
  if (schema.returns().size() == 2) (*stack)[first] = given[0];
  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
}

// DistributedDataParallel refuses to run on a device that has no timer.
struct IdleTimer final : c10d::Timer {
  explicit IdleTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
