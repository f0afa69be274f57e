// What torch asks of a device type. An event is just a number.

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return resolved(kCUDA); }
  void uncheckedSetDevice(Device d) const noexcept override {
    current_device = resolved(d).index();
  }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < std::max<int>(1, device_count()), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(d);
  }
  Device exchangeDevice(Device d) const override {
    Device old = getDevice();
    setDevice(d);
    return old;
  }
  Stream getStream(Device d) const override { return current_stream(d); }
  Stream getDefaultStream(Device d) const override { return stream_on(d, 0); }
  Stream getNewStream(Device d, int) const override { return stream_on(d, ++last_id); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override {
    return stream_on(s.device(), std::exchange(current_ids[s.device_index()], s.id()));
  }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(++last_id);
    tell("record", *event, label(s));
  }
  void block(void* event, const Stream& s) const override { tell("wait", event, label(s)); }
  bool queryEvent(void* event) const override { return tell("query", event); }
  bool queryStream(const Stream& s) const override {
    synchronizeStream(s);
    return true;
  }
  void synchronizeEvent(void* event) const override { tell("synchronize_event", event); }
  void synchronizeStream(const Stream& s) const override {
    host_waits_for(s, "synchronize_stream");
  }
  void synchronizeDevice(DeviceIndex) const override { tell("synchronize"); }
  void recordDataPtrOnStream(const c10::DataPtr& p, const Stream& s) const override {
    device_memory.recordStream(p, s);
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};

struct CUDAHooks final : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count(); }
  bool hasCUDA() const override { return device_count(); }
  bool hasPrimaryContext(DeviceIndex) const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex current_device() const override { return resolved(kCUDA).index(); }
  DeviceIndex getCurrentDevice() const override { return current_device(); }
  const at::Generator& getDefaultGenerator(DeviceIndex i) const override {
    return default_generator({kCUDA, i});
  }
  at::Generator getNewGenerator(DeviceIndex i) const override {
    return at::make_generator<Random>(Device(kCUDA, i));
  }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* p) const override {
    std::lock_guard lock(books);
    auto next = pinned_sizes.upper_bound(uintptr_t(p));
    if (next == pinned_sizes.begin()) return false;
    auto [start, size] = *std::prev(next);
    return uintptr_t(p) < start + size;
  }
};
