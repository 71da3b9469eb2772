#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

// Maps all pages of a block that is about to be filled. Page faults would take a third of the time to open a model.
// Huge pages are no cure: in a virtual machine, fresh ones can take far longer.
inline void map_at_once([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_POPULATE_WRITE
  const uintptr_t before = uintptr_t(block) % getpagesize();
  madvise(static_cast<char*>(block) - before, before + bytes, MADV_POPULATE_WRITE);
#endif
}
