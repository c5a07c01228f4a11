// The calling thread's GPU, and the workspace that we lend on it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>

#include "libraries.hpp"

namespace lttune::preload {

// While any thread captures a graph, CUDA forbids calls such as an allocation, and spoils the
// capture if one is made. Ours are no part of the graph, and this says so for the length of a
// block.
class OutsideCapture {
 public:
  OutsideCapture() { driver().exchange_capture_mode(&mode_); }
  ~OutsideCapture() { driver().exchange_capture_mode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;

 private:
  int mode_ = kRelaxedCapture;
};

// One context. Its id is never used again, so nothing of ours outlives a reset of the device.
struct Gpu {
  unsigned long long context;
  std::string name;
  int sm_count;
  std::atomic<std::size_t> lent_bytes{0};
};

// Null if the thread has no context, as before its first CUDA call or in a forked child.
inline std::shared_ptr<Gpu> current_gpu() {
  unsigned long long context = 0;
  if (driver().context_id(nullptr, &context)) return nullptr;
  return memoized(context, [&] {
    int device = 0, sm_count = 0;
    char name[256] = "";
    if (driver().current_device(&device) || driver().device_name(name, sizeof name, device) ||
        driver().device_attribute(&sm_count, kSmCountAttribute, device)) {
      throw Error("the driver does not describe the GPU");
    }
    return Gpu{context, name, sm_count};
  });
}

// A buffer that no other launch uses at the same time:
//  - Launches on one stream run in turn, so each stream has buffers of its own.
//  - A graph may later run on any stream, beside anything. So each capture has its own too.
//  - A call may enqueue several kernels, so threads that share a stream take turns to make it.
// Buffers are never freed, as we cannot know when a graph has run for the last time.
class Loan {
 public:
  // The memory comes out of the program's, so a context gets no more than this in all.
  static constexpr std::size_t kLimitBytes = 256 << 20;

  Loan(Gpu& gpu, Stream stream, std::size_t needed_bytes) {
    int is_capturing = 0;
    std::uint64_t capture = 0;
    if (driver().capture_info(stream, &is_capturing, &capture, nullptr, nullptr, nullptr)) return;
    // A destroyed stream's handle can be given out again while its work still runs; its id cannot.
    unsigned long long queue = reinterpret_cast<std::uintptr_t>(stream);
    if (!is_capturing && driver().stream_id(stream, &queue)) return;

    std::size_t bytes = kSmallestBytes;
    while (bytes < needed_bytes && bytes <= kLimitBytes) bytes *= 2;
    const auto key =
        std::tuple(gpu.context, is_capturing, is_capturing ? capture : 0, queue, bytes);
    buffer_ = memoized(key, [] { return Buffer{}; });
    turn_ = std::unique_lock(buffer_->turn);
    if (!std::exchange(buffer_->was_asked_for, true)) buffer_->address = allocate(gpu, bytes);
  }

  // Null if there is none to be had.
  void* address() const { return buffer_ ? buffer_->address : nullptr; }

 private:
  static constexpr std::size_t kSmallestBytes = 4096;

  struct Buffer {
    std::mutex turn;
    bool was_asked_for = false;
    void* address = nullptr;
  };

  static void* allocate(Gpu& gpu, std::size_t bytes) {
    const OutsideCapture outside;
    void* address = nullptr;
    if ((gpu.lent_bytes += bytes) <= kLimitBytes && !driver().allocate(&address, bytes))
      return address;
    gpu.lent_bytes -= bytes;
    return nullptr;
  }

  std::shared_ptr<Buffer> buffer_;
  std::unique_lock<std::mutex> turn_;
};

}  // namespace lttune::preload
