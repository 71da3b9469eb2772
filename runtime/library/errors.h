// What goes wrong is thrown, and becomes a status and a message at the library's edge.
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

// Of what a caller gives. The message's values are worked out only if it fails.
#define REQUIRE(fine, ...) ((fine) ? void() : fail(GK_BAD_INPUT, __VA_ARGS__))

// Of what a file holds. Only one that `graphkiln pack` did not write can fail.
inline void sound(bool fine, const char* part) {
  REQUIRE(fine, "the model is damaged, in its %s; pack it again", part);
}

// Puts the place before the message of whatever fails in the work.
template <class Work>
void located(const char* kind, long long number, const Work& work) try {
  work();
} catch (const Failure& failure) {
  fail(failure.status, "%s %lld: %s", kind, number, failure.message);
}
