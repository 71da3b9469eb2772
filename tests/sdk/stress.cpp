// stress threads|arithmetic MODEL.gk. Both print the allocations up to the end of a first pass over the golden items,
// and those in a second pass with other batches.
//
// threads:     eight callers on one model, which has threads of its own, must get the answers of one.
// arithmetic:  a caller's traps and rounding must change no answer, and must be kept.
#include <cfenv>

#include "golden_calls.h"

static std::atomic<long> allocations;

#ifndef __SANITIZE_THREAD__
extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t),
    *__libc_memalign(size_t, size_t);
void* malloc(size_t size) { return allocations++, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void* realloc(void* old, size_t size) { return allocations++, __libc_realloc(old, size); }
void* aligned_alloc(size_t alignment, size_t size) { return allocations++, __libc_memalign(alignment, size); }
int posix_memalign(void** found, size_t alignment, size_t size) {
  return (*found = aligned_alloc(alignment, size)) ? 0 : ENOMEM;
}
}
#endif

static void check(int status) {
  if (status) std::fprintf(stderr, "%s\n", gk_error()), std::_Exit(status);
}

static void require_same(const std::vector<GoldenCalls::Answer>& ours, const std::vector<GoldenCalls::Answer>& theirs) {
  for (size_t k = 0; k < ours.size(); k++)
    if (std::memcmp(ours[k].values.data(), theirs[k].values.data(), 8 * GoldenCalls::Answer::ROOM)) std::_Exit(11);
}

int main(int, char** arguments) {
  const bool threads = !std::strcmp(arguments[1], "threads");
  const gk_options options{nullptr, threads ? 3 : 0, 0};
  gk_model* model;
  check(gk_open(arguments[2], &options, &model));
  const GoldenCalls golden(arguments[2], model);
  const size_t count = std::min<size_t>(golden.count, threads ? 12 : 999);
  const auto pass = [&](std::vector<GoldenCalls::Answer>& answers, size_t batched = 0) {
    for (size_t k = 0; k < count; k++) check(golden.call(model, k, k % 2 == batched ? 4 : 1, answers[k]));
  };

  std::vector<GoldenCalls::Answer> expected(count);
  std::vector<GoldenCalls::Answer> in_other_batches(count);
  const long cold = (pass(expected), allocations.exchange(0)), warm = (pass(in_other_batches, 1), allocations.load());
  std::printf("%ld %ld\n", cold, warm);
  if (!std::strcmp(arguments[1], "arithmetic")) {
    std::vector<GoldenCalls::Answer> found(count);
    std::fesetround(FE_TOWARDZERO), feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    gk_close(model), check(gk_open(arguments[2], &options, &model)), check(gk_verify(model)), pass(found);
    require_same(found, expected);
    if (volatile float one = 1, three = 3; one / three != 0x1.555554p-2f) return 12;
    // A call of two batches, the second of one item, must leave room for each item of the first.
    gk_close(model), check(gk_open(arguments[2], &options, &model));
    if (gk_description about; gk_describe(model, &about), about.takes == GK_GRAPHS) {
      check(golden.call(model, 0, 33, found[0])), allocations = 0;
      for (size_t k = 0; k < std::min<size_t>(count, 33); k++) check(golden.call(model, k, 1, found[0]));
      if (allocations) return 13;
    }
  }
  std::vector<std::thread> callers;
  for (int seat = 0; threads && seat < 8; seat++)
    callers.emplace_back([&, seat] {
      std::vector<GoldenCalls::Answer> found(count);
      for (int round = 0; round < 2; round++) {
        pass(found);
        if (gk_predict_graphs(model, nullptr, 1, nullptr, 0) != GK_BAD_INPUT || !*gk_error()) std::_Exit(10);
        require_same(found, expected);
      }
      if (seat == 0) check(gk_verify(model));
    });
  for (std::thread& caller : callers) caller.join();
  gk_close(model);
}
