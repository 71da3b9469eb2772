// stress threads MODEL.gk: eight threads on one model must get the answers of one. The model has threads too.
// stress allocations MODEL.gk: prints the allocations until all golden items are answered, and in a second pass.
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

int main(int, char** arguments) {
  const bool threads = !std::strcmp(arguments[1], "threads");
  const gk_options options{nullptr, threads ? 3 : 0, 0};
  gk_model* model;
  check(gk_open(arguments[2], &options, &model));
  const GoldenCalls golden(arguments[2], model);
  const size_t count = std::min<size_t>(golden.count, threads ? 12 : 200);
  const auto pass = [&](std::vector<GoldenCalls::Answer>& answers) {
    for (size_t k = 0; k < count; k++) check(golden.call(model, k, k % 2 ? 1 : 4, answers[k]));
  };

  std::vector<GoldenCalls::Answer> expected(count);
  const long cold = (pass(expected), allocations.exchange(0)), warm = (pass(expected), allocations.load());
  std::printf("%ld %ld\n", cold, warm);
  std::vector<std::thread> callers;
  for (int seat = 0; threads && seat < 8; seat++)
    callers.emplace_back([&, seat] {
      std::vector<GoldenCalls::Answer> found(count);
      for (int round = 0; round < 2; round++) {
        pass(found);
        if (gk_predict_graphs(model, nullptr, 1, nullptr, 0) != GK_BAD_INPUT || !*gk_error()) std::_Exit(10);
        for (size_t k = 0; k < count; k++)
          if (std::memcmp(found[k].values.data(), expected[k].values.data(), 8 * GoldenCalls::Answer::ROOM))
            std::_Exit(11);
      }
      if (seat == 0) check(gk_verify(model));
    });
  for (std::thread& caller : callers) caller.join();
  gk_close(model);
}
