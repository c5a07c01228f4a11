// How many calls were swapped, and why the others were not.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace lttune::preload {

// `lttune run` names a file here, and reports when the command has ended.
inline constexpr char kTallyVariable[] = "LTTUNE_RUN_TALLY";

// All of a command's processes count in one shared file, which starts as zeros. So the counts
// outlast a process that is killed or leaves by _exit, as workers do.
class Tally {
 public:
  // Null if the file cannot be had.
  static Tally* in_file(const char* path) {
    const int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return nullptr;
    // Writing to a page that the disk has no room for would end the program.
    Tally* tally = posix_fallocate(file, 0, sizeof(Tally)) ? nullptr : mapped(MAP_SHARED, file);
    close(file);
    return tally;
  }

  static Tally* in_memory() { return mapped(MAP_SHARED | MAP_ANONYMOUS, -1); }

  void count_swap() { ++swapped_; }

  void count_pass(std::string_view reason) {
    ++passed_;
    const std::size_t hash = std::hash<std::string_view>()(reason) | 1;
    for (Line& line : lines_) {
      std::size_t owner = line.hash;
      if (!owner && line.hash.compare_exchange_strong(owner, hash)) {
        reason.copy(line.reason, sizeof line.reason - 1);
        owner = hash;
      }
      if (owner == hash) return void(++line.calls);
    }
  }

  std::string report() const {
    const std::uint64_t swapped = swapped_, passed = passed_;
    if (swapped + passed == 0) {
      return "lttune: swapped 0 calls, as none reached cublasLtMatmul or cublasGemmEx. Calls are "
             "not "
             "seen in a program that links cuBLAS statically, opens it with dlopen or clears "
             "LD_PRELOAD, nor in a container that it starts\n";
    }
    std::multimap<std::uint64_t, std::string, std::greater<>> reasons;
    std::uint64_t listed = 0;
    for (const Line& line : lines_) {
      if (const std::uint64_t calls = line.calls) {
        reasons.emplace(calls, line.reason);
        listed += calls;
      }
    }
    if (listed < passed) reasons.emplace(passed - listed, "other reasons");
    std::string text = "lttune: swapped " + std::to_string(swapped) + " of " +
                       std::to_string(swapped + passed) + " calls\n";
    for (auto& [calls, reason] : reasons) {
      // A reason may quote a cache, whose text must not drive the terminal.
      std::replace_if(reason.begin(), reason.end(), [](unsigned char c) { return c < ' '; }, '?');
      text += "lttune:   " + std::to_string(calls) + " not swapped: " + reason + "\n";
    }
    return text;
  }

 private:
  static Tally* mapped(int flags, int file) {
    void* memory = mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, flags, file, 0);
    return memory == MAP_FAILED ? nullptr : static_cast<Tally*>(memory);
  }

  struct Line {
    std::atomic<std::size_t> hash;  // Of the reason; zero while the line is free.
    std::atomic<std::uint64_t> calls;
    char reason[496];
  };

  std::atomic<std::uint64_t> swapped_, passed_;
  Line lines_[63];
};

// The command's tally or else this process's own, which includes its forks and is printed at exit.
inline Tally* tally() {
  static Tally* const shared = Tally::in_file(std::getenv(kTallyVariable));
  if (shared) return shared;
  static Tally* const own = Tally::in_memory();
  static const pid_t owner = getpid();
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (!own || getpid() != owner) return;
    // If nobody reads stderr any more, that must not change the exit status.
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    std::fputs(own->report().c_str(), stderr);
  });
  return own;
}

}  // namespace lttune::preload
