// All the kernels, for the instruction set that the compiler was told of. NAME is that set's name.
#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "library/cpu.h"
#include "library/pages.h"
#include "library/tasks/colours.h"

// One library holds every set's kernels, so their names must stay within this file.
namespace {

#include "decoder.h"
#include "machine.h"

std::unique_ptr<Runner> open_program(const Node& program, const Settings& settings) {
  if (program["calls"]) return std::make_unique<Machine>(program, settings);
  return std::make_unique<decoding::Decoder>(program, settings.threads);
}

}  // namespace

#define DEFINE_AS(name) extern const Kernels name##_kernels{#name, open_program, amx::permitted}
#define DEFINE(name) DEFINE_AS(name)
DEFINE(NAME);
