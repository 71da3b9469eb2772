// Threads that share the tasks of one step. The caller works too, so it never waits for a thread to wake.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

class Team {
 public:
  explicit Team(int threads) {
    try {
      while (size() < threads) helpers.emplace_back([this] { help(); });
    } catch (const std::system_error&) {  // The system allows no more threads; fewer give the same answers.
    }
  }

  ~Team() {
    stopping = true;
    wake();
    for (auto& helper : helpers) helper.join();
  }

  int size() const { return int(helpers.size()) + 1; }

  // Calls task(k) for each k below count. One caller at a time.
  template <class Task>
  void share(int64_t count, const Task& task) {
    context = &task, total = count, done = 0;
    call = [](const void* task, int64_t k) { (*static_cast<const Task*>(task))(k); };
    left = count;
    if (sleepers) wake();
    work();
    for (int spins = 0; done < count; spins++) relax(spins);
    if (failed.exchange(false)) throw std::bad_alloc();
  }

 private:
  // Longer than the encoding between two calls, and short enough to cost an idle server nothing.
  static constexpr std::chrono::microseconds PATIENCE{1000};

  static void relax(int spins) {
    if (spins % 256 == 255) std::this_thread::yield();  // There may be more threads than cores.
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  // A step cannot end before a task that was taken is done, so its description is read only after taking one.
  void work() {
    for (int64_t seen = left; seen > 0;) {
      if (!left.compare_exchange_weak(seen, seen - 1)) continue;
      try {
        call(context, total - seen);
      } catch (const std::exception&) {
        failed = true;
      }
      done++;
      seen = left;
    }
  }

  void help() {
    while (!stopping) {
      work();
      auto until = std::chrono::steady_clock::now() + PATIENCE;
      for (int spins = 0; !left && (spins % 64 || std::chrono::steady_clock::now() < until); spins++) relax(spins);
      if (left) continue;
      std::unique_lock lock(mutex);
      sleepers++;
      awake.wait(lock, [this] { return left || stopping; });
      sleepers--;
    }
  }

  void wake() {
    std::lock_guard lock(mutex);
    awake.notify_all();
  }

  void (*call)(const void*, int64_t) = nullptr;
  const void* context = nullptr;
  int64_t total = 0;
  alignas(64) std::atomic<int64_t> left{0};
  alignas(64) std::atomic<int64_t> done{0};
  std::atomic<int> sleepers{0};
  std::atomic<bool> stopping{false}, failed{false};
  std::mutex mutex;
  std::condition_variable awake;
  std::vector<std::thread> helpers;
};

// `work` is in multiply-adds, or their equivalent in time. Below about 10 microseconds, sharing loses.
template <class Task>
void for_each(Team* team, int64_t count, double work, const Task& task) {
  if (team && count > 1 && work > 5e5) return team->share(count, task);
  for (int64_t k = 0; k < count; k++) task(k);
}
