// No exception leaves the library, and none of the caller's floating-point settings enters it.
#pragma once
#include <cfenv>
#include <new>
#include <stdexcept>

#include "errors.h"

inline thread_local char last_error[sizeof Failure::message];

// While it lives, numbers round to the nearest and nothing traps. Threads that start meanwhile inherit that.
class UsualArithmetic {
 public:
#ifdef __x86_64__  // Only the vector unit is used, and its settings are far quicker to reach than all.
  UsualArithmetic() {
    if (differs()) __builtin_ia32_ldmxcsr(USUAL);
  }
  ~UsualArithmetic() {
    if (differs()) __builtin_ia32_ldmxcsr(callers);
  }

 private:
  static constexpr unsigned USUAL = 0x1f80, FLAGS = 0x3f;
  const unsigned callers = __builtin_ia32_stmxcsr();

  bool differs() const { return (callers & ~FLAGS) != USUAL; }
#else
  UsualArithmetic() { std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV); }
  ~UsualArithmetic() { std::fesetenv(&callers); }

 private:
  std::fenv_t callers;
#endif
};

// It lets a thread's cancellation pass, which is no std::exception.
template <class Work>
int status_of(const Work& work) {
  const auto report = [](int status, const char* before, const char* message) {
    return std::snprintf(last_error, sizeof last_error, "%s%s", before, message), status;
  };
  const char* const memory = "out of memory; use fewer or smaller items";
  const UsualArithmetic arithmetic;
  try {
    return work(), GK_OK;
  } catch (const Failure& failure) {
    return report(failure.status, "", failure.message);
  } catch (const std::bad_alloc&) {
    return report(GK_BAD_INPUT, "", memory);
  } catch (const std::length_error&) {
    return report(GK_BAD_INPUT, "", memory);
  } catch (const std::exception& error) {
    return report(GK_BUG, "this is a bug in graphkiln; please report it: ", error.what());
  }
}

// Puts the file's name before the message of whatever fails in the work.
template <class Work>
int status_of(const char* path, const Work& work) {
  return status_of([&] {
    REQUIRE(path, "the path is NULL");
    try {
      work();
    } catch (const Failure& failure) {
      fail(failure.status, "%.300s: %s", path, failure.message);
    }
  });
}
