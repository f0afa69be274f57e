// The observer gets one line of words for each thing that happens.

std::atomic<int (*)(const char*)> observer{nullptr};
// Nothing here is ever destroyed, because tensors may be freed after the statics are.
std::mutex books;  // guards the four below; never held while the observer runs
auto& unreported_frees = *new std::vector<uintptr_t>;
auto& pinned_sizes = *new std::map<uintptr_t, size_t>;
int64_t allocated = 0, peak = 0;

template <class... Words>
int tell(const Words&... words) {
  auto listener = observer.load();
  if (!listener) return 1;
  // Memory is freed in places where Python must not run, so frees are told with the next line.
  std::vector<uintptr_t> frees;
  {
    std::lock_guard lock(books);
    frees.swap(unreported_frees);
  }
  for (auto address : frees) listener(c10::str("free ", address).c_str());
  return listener((c10::str(words, " ") + ...).c_str());
}

std::atomic<int> sync_debug_mode{0};  // 1 warns and 2 raises, as in torch.cuda.set_sync_debug_mode

// `why` is "synchronize_stream" for a call that asks to wait, and "stall" for one that has to.
void host_waits_for(Stream s, const char* why = "stall") {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode) TORCH_WARN("called a synchronizing CUDA operation");
  tell(why, label(s));
}

int64_t end_of(const Tensor& t) {
  int64_t last = t.storage_offset();
  for (int64_t d = 0; d < t.dim(); d++) last += (t.size(d) - 1) * t.stride(d);
  return (last + 1) * t.itemsize();
}
// "r" or "w", the block's address, and the first and last bytes that the tensor spans in it.
std::string span(const Tensor& t, bool written) {
  if (!observer.load() || !t.numel()) return "";
  return c10::str(written ? " w," : " r,", uintptr_t(t.storage().data()), ",",
                  t.storage_offset() * t.itemsize(), ",", end_of(t));
}
