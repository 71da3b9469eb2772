#pragma once
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

// For a large block that is about to be filled. With small pages, a third of the time to open a model goes to faults.
inline void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t PAGE = 2 << 20;
  const uintptr_t first = (uintptr_t(block) + PAGE - 1) / PAGE * PAGE, end = (uintptr_t(block) + bytes) / PAGE * PAGE;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}
