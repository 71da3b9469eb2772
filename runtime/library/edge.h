// No exception leaves the library.
#pragma once
#include <new>
#include <stdexcept>

#include "errors.h"

inline thread_local char last_error[sizeof Failure::message];

// It lets a thread's cancellation pass, which is no std::exception.
template <class Work>
int status_of(const Work& work) {
  const auto report = [](int status, const char* before, const char* message) {
    return std::snprintf(last_error, sizeof last_error, "%s%s", before, message), status;
  };
  const char* const memory = "out of memory; use fewer or smaller items";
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
