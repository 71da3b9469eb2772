// Threads that share the tasks of one step. The caller works too, so it never waits for a thread to wake.
//
// Each thread starts on a stretch of its own, so that step after step it meets the same rows and weights in its cache.
// A thread that is done takes tasks from the ends of the other stretches.
#pragma once

class Team;

// The tasks that fall to one thread: `for (int64_t k; turn.next(k);)`.
struct Turn {
  Team* team;  // With no team, this thread takes all tasks below `end`.
  Watch* watch;
  int64_t first, end;
  int seat = 0;
  int64_t taken = 0;

  inline bool next(int64_t& task);
};

class Team {
 public:
  explicit Team(int threads) : stretches(threads) {
    helpers.reserve(threads);
    try {
      while (size() < threads) helpers.emplace_back([this, seat = size()] { help(seat); });
    } catch (const std::exception&) {  // The system allows no more threads; fewer give the same answers.
    }
  }

  ~Team() {
    stopping = true;
    wake();
    for (auto& helper : helpers) helper.join();
  }

  int size() const { return int(helpers.size()) + 1; }

  // One caller at a time may share. `Lease` takes it, and gives it back.
  std::atomic<bool> in_use{false};

  template <class Work>
  void share(int64_t count, Watch* watch, const Work& job) {
    context = &job, watching = watch, done = 0;
    call = [](const void* job, Turn& turn) { (*static_cast<const Work*>(job))(turn); };
    const int64_t threads = std::min<int64_t>(size(), count);
    for (int64_t seat = threads; seat--;)
      stretches[seat].tasks = uint64_t(count * (seat + 1) / threads) << 32 | uint64_t(count * seat / threads);
    if (sleepers) wake();
    work(0);
    for (int spins = 0; done < count; spins++) {
      relax(spins);
      if (watch && spins % 256 == 255) watch->interrupted();
    }
    if (failed.exchange(false)) std::rethrow_exception(std::exchange(failure, nullptr));
  }

  // The next task for this thread, or -1 if none is left.
  int64_t take(int seat) {
    for (size_t k = 0, at = seat; k < stretches.size(); k++, at = at + 1 < stretches.size() ? at + 1 : 0)
      for (uint64_t seen = stretches[at].tasks; has_any(seen);)
        if (stretches[at].tasks.compare_exchange_weak(seen, k ? seen - (uint64_t{1} << 32) : seen + 1))
          return k ? (seen >> 32) - 1 : uint32_t(seen);
    return -1;
  }

 private:
  // How long an idle thread spins before it sleeps. That outlasts the encoding between two calls, and costs little.
  static constexpr std::chrono::microseconds PATIENCE{1000};

  struct alignas(128) Stretch {
    std::atomic<uint64_t> tasks{0};  // The next in the lower half, and the end in the upper.
  };
  static bool has_any(uint64_t tasks) { return uint32_t(tasks) < tasks >> 32; }

  static void relax(int spins) {
    if (spins % 256 == 255) std::this_thread::yield();  // There may be more threads than cores.
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  // A step cannot end before a task that was taken is done, so its description is read only after taking one.
  void work(int seat) {
    const int64_t first = take(seat);
    if (first < 0) return;
    Turn turn{this, watching, first, 0, seat};
    try {
      call(context, turn);
    } catch (const std::exception&) {
      if (!failed.exchange(true)) failure = std::current_exception();
      for (turn.taken = std::max<int64_t>(turn.taken, 1); take(seat) >= 0;) turn.taken++;
    }
    done += turn.taken;
  }

  void help(int seat) {
    const auto wanted = [&] { return has_any(stretches[seat].tasks) || stopping; };
    while (!stopping) {
      work(seat);
      auto until = std::chrono::steady_clock::now() + PATIENCE;
      for (int spins = 0; !wanted() && (spins % 64 || std::chrono::steady_clock::now() < until); spins++) relax(spins);
      if (wanted()) continue;
      std::unique_lock lock(mutex);
      sleepers++;
      for (const auto seen = calls; calls == seen && !wanted();) awake.wait(lock);
      sleepers--;
    }
  }

  void wake() {
    std::lock_guard lock(mutex);
    calls++, awake.notify_all();
  }

  void (*call)(const void*, Turn&) = nullptr;
  const void* context = nullptr;
  Watch* watching = nullptr;
  std::exception_ptr failure;
  alignas(64) std::vector<Stretch> stretches;
  std::atomic<int> sleepers{0};
  std::atomic<bool> stopping{false}, failed{false};
  alignas(64) std::atomic<int64_t> done{0};
  std::mutex mutex;
  std::condition_variable awake;
  uint64_t calls = 0;  // Counts the wake-ups. A thread that wakes too late for a step spins until the next.
  std::vector<std::thread> helpers;
};

inline bool Turn::next(int64_t& task) {
  if (watch) watch->check();
  task = !team ? (taken < end ? taken : -1) : taken ? team->take(seat) : first;
  return task >= 0 && ++taken;
}

// Who works on a call: a team, or the caller alone. `work` is in multiply-adds, or their equivalent in time.
struct Workers {
  static constexpr double WORTH_SHARING = 5e5;  // About 10 microseconds.
  static constexpr double WORTH_WATCHING = 2e8;

  Team* team = nullptr;
  Watch* watch = nullptr;

  int size() const { return team ? team->size() : 1; }

  // Calls job(turn) once in each thread that gets any of the tasks.
  template <class Work>
  void share(int64_t count, double work, const Work& job) const {
    Watch* if_long = work > WORTH_WATCHING ? watch : nullptr;
    if (team && count > 1 && count <= INT32_MAX && work > WORTH_SHARING) return team->share(count, if_long, job);
    Turn all{nullptr, if_long, 0, count};
    job(all);
  }

  template <class Task>
  void for_each(int64_t count, double work, const Task& task) const {
    share(count, work, [&](Turn& turn) {
      for (int64_t k; turn.next(k);) task(k);
    });
  }

  // Calls task(first, end) for the rows below `count`, a few at a time.
  template <class Task>
  void for_rows(int64_t count, double work, const Task& task) const {
    constexpr int64_t ROWS = 256;
    for_each((count + ROWS - 1) / ROWS, work, [&](int64_t k) { task(k * ROWS, std::min(count, (k + 1) * ROWS)); });
  }
};

// A caller that finds the team busy works alone.
class Lease {
 public:
  explicit Lease(Team& wanted) : team(wanted.size() > 1 && !wanted.in_use.exchange(true) ? &wanted : nullptr) {}
  ~Lease() {
    if (team) team->in_use = false;
  }
  Team* const team;
};
