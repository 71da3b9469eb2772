#include "cpu.h"

extern const Kernels portable_kernels;

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>

// These are weak, since an old compiler cannot build the newer sets.
[[gnu::weak]] extern const Kernels avx2_kernels, avx512_kernels, avx512bf16_kernels, amx_kernels;

std::vector<Kernels> kernels_of_this_cpu() {
  unsigned eax = 0, ebx, ecx, edx = 0, later = 0, unused;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx), __get_cpuid_count(7, 1, &later, &ebx, &ecx, &unused);
  constexpr unsigned BF16 = 1 << 5, AMX = 1 << 22 | 1 << 24 | 1 << 25;
  __builtin_cpu_init();  // This one also knows which registers the system saves.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512vnni") && later & BF16;

  std::vector<Kernels> found;
  const auto add = [&](const char* name, const Kernels* own) { found.push_back(own ? *own : Kernels{name}); };
  if (bf16 && (edx & AMX) == AMX) add("amx", &amx_kernels);
  if (bf16) add("avx512bf16", &avx512bf16_kernels);
  if (avx512) add("avx512", &avx512_kernels);
  if (avx2) add("avx2", &avx2_kernels);
  return found.push_back(portable_kernels), found;
}
#else
std::vector<Kernels> kernels_of_this_cpu() { return {portable_kernels}; }
#endif

Kernels kernels_named(const char* name) {
  for (const Kernels& each : kernels_of_this_cpu())
    if (each.open && (!name || !std::strcmp(name, each.name))) return each;
  fail(GK_UNAVAILABLE, "there are no %s kernels for this CPU", name);
}
