// Devices and streams. As in CUDA, the current ones belong to the thread.

constexpr int kDevices = 8;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_ids[kDevices] = {};
std::atomic<int64_t> last_id{0};  // of streams and events

DeviceIndex device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return kDevices;
  return *visible ? std::min<int>(kDevices, 1 + std::ranges::count(std::string(visible), ',')) : 0;
}
Device resolved(Device d) { return {kCUDA, d.has_index() ? d.index() : current_device}; }
Stream stream_on(Device d, c10::StreamId id) { return Stream(Stream::UNSAFE, resolved(d), id); }
Stream current_stream(Device d) { return stream_on(d, current_ids[resolved(d).index()]); }
std::string label(Stream s) { return c10::str(s.device(), "/", s.id()); }
