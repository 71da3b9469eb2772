// Ctrl-C during a call. This is all that the kernels know of Python.
#pragma once
#include <Python.h>

#include <atomic>
#include <chrono>
#include <exception>

struct Interrupted : std::exception {};

// A call's time without the GIL. Only the main thread can run a signal's handler, so no other caller is watched.
class Watch {
 public:
  using Clock = std::chrono::steady_clock;
  const Clock::time_point started = Clock::now();

  explicit Watch(unsigned long main_thread)
      : main_thread(main_thread), watched(PyThread_get_thread_ident() == main_thread), state(PyEval_SaveThread()) {}

  // Not a destructor: at exit Python ends a daemon thread in here, by unwinding its stack.
  void end() { PyEval_RestoreThread(state); }

  // Any thread may ask. If a handler has raised, its exception is left for the caller to find.
  bool interrupted() {
    if (watched && !raised && PyThread_get_thread_ident() == main_thread && Clock::now() > due) {
      PyEval_RestoreThread(state);
      raised = PyErr_CheckSignals() != 0;
      state = PyEval_SaveThread(), due = Clock::now() + INTERVAL;
    }
    return raised;
  }

  void check() {
    if (interrupted()) throw Interrupted();
  }

 private:
  static constexpr std::chrono::milliseconds INTERVAL{100};  // Taking the GIL from a busy thread costs 5.
  const unsigned long main_thread;
  const bool watched;
  PyThreadState* state;
  Clock::time_point due = started + INTERVAL;
  std::atomic<bool> raised{false};
};
