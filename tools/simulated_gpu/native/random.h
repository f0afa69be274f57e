// Random numbers. The state is a seed and an offset, in the 16 bytes that CUDA uses.

struct Random final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};
  explicit Random(Device d) : GeneratorImpl(d, c10::DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override {
    state[0] = seed;
    state[1] = 0;
  }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state[0];
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Tensor bytes = at::empty({sizeof state}, at::kByte);
    memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Random* clone_impl() const override {
    auto* copy = new Random(device_);
    memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

auto* default_generators = new at::Generator[kDevices];  // made by devices.py
const at::Generator& default_generator(Device d) { return default_generators[resolved(d).index()]; }

// While it lives, the CPU kernels draw numbers that depend on the device's generator alone.
struct DrawingFrom {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor saved = cpu.get_state();
  explicit DrawingFrom(at::Generator g) {
    g.set_offset(g.get_offset() + 4);
    cpu.set_current_seed(c10::twang_mix64(c10::twang_mix64(g.current_seed()) + g.get_offset()));
  }
  ~DrawingFrom() { cpu.set_state(saved); }
};
