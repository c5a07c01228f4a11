// Answers that are worked out once, and shared by all threads.
#pragma once

#include <pthread.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

namespace lttune::preload {

// Held only for a step in a map, and never across a call into CUDA or the dynamic loader, so it
// cannot deadlock with their locks. A fork waits for it, or the child might find it held for ever.
inline std::mutex& memo_lock() {
  static std::mutex lock;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
  return lock;
}

// The value that make() gave for this key. Each place that calls this has a map of its own, as
// each lambda is a type of its own. Threads that ask at once may all make it, and then get the
// same.
template <typename Key, typename Make>
auto memoized(const Key& key, Make make) {
  using Value = decltype(make());
  // A program with ever new shapes must not grow without end.
  constexpr std::size_t kMaxKeys = 1 << 16;
  // Never destroyed: the program's threads and destructors may still call while it exits.
  static auto& values = *new std::map<Key, std::shared_ptr<Value>>;

  std::unique_lock lock(memo_lock());
  if (const auto found = values.find(key); found != values.end()) return found->second;
  lock.unlock();
  const std::shared_ptr<Value> made(new Value(make()));
  lock.lock();
  if (values.size() >= kMaxKeys) values.clear();
  return values.emplace(key, made).first->second;
}

}  // namespace lttune::preload
