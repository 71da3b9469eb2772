// The CPU kernels, which are compiled once for each instruction set.
#pragma once
#include "items.h"

struct Settings {
  int threads = 1;
  bool matrix_unit = true;  // Whether to use AMX, if the CPU has it.
  bool trusted = false;     // Whether this process made the program, from operators that it has checked.
};

struct Kernels {
  const char* name;
  // A program as runtime/backends/native/cpu/calls.py or decoder.py describes it.
  std::unique_ptr<Runner> (*open)(const Node& program, const Settings& settings);
  bool (*has_matrix_unit)();  // This asks the system for permission, so call it only for bf16 or int8.
};

// The kernels that this CPU can run, fastest first. A set that did not compile has only its name.
std::vector<Kernels> kernels_of_this_cpu();

// Without a name, the fastest.
Kernels kernels_named(const char* name);
