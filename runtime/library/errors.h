// An error is thrown as a Failure. edge.h turns it into a status and a message before it can leave the library.
#pragma once
#include <cstdarg>
#include <cstdio>
#include <exception>

#include "graphkiln.h"

struct Failure : std::exception {
  int status = GK_BUG;
  char message[1024] = "";

  const char* what() const noexcept override { return message; }
};

[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] inline void fail(int status, const char* format, ...) {
  Failure failure;
  std::va_list values;
  va_start(values, format);
  std::vsnprintf(failure.message, sizeof failure.message, format, values);
  va_end(values);
  failure.status = status;
  throw failure;
}

// Checks a caller's input. The message's values are worked out only if the check fails.
#define REQUIRE(fine, ...) ((fine) ? void() : fail(GK_BAD_INPUT, __VA_ARGS__))

// Checks a file's contents. This fails only for a file that `graphkiln pack` did not write.
inline void sound(bool fine, const char* part) {
  REQUIRE(fine, "the model is damaged, in its %s; pack it again", part);
}

// Runs the work. If it fails, the message gains a prefix such as "item 3: ".
template <class Work>
void located(const char* kind, long long number, const Work& work) try {
  work();
} catch (const Failure& failure) {
  fail(failure.status, "%s %lld: %s", kind, number, failure.message);
}
