// Memory that remembers, for each word, who last wrote it and who last read it.
#pragma once
#include <sys/mman.h>

#include <cstdint>
#include <map>
#include <memory>
#include <new>

namespace ptx {

// Who touched a word, and when. A block's epoch is the number of barriers that it has passed.
struct Stamp {
  uint64_t launch : 20, block : 17, epoch : 17, warp : 6;  // Launches count from 1.
  uint64_t bytes : 4;                                      // A bit for each that it touched.

  static constexpr uint64_t MOST_LAUNCHES = (1 << 20) - 1, MANY_BLOCKS = (1 << 17) - 1, MANY_WARPS = (1 << 6) - 1;
  static constexpr uint64_t IN_FLIGHT = (1 << 17) - 1;  // The epoch of a copy that nobody has waited for.
};

struct History {
  Stamp written, read;
};

// Zeros that cost nothing until they are touched.
template <class T>
std::shared_ptr<T[]> pages(size_t count) {
  const size_t bytes = sizeof(T) * count + 1;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<T*>(start), [bytes](T* owned) { munmap(owned, bytes); }};
}

struct Region {
  size_t size;
  std::shared_ptr<uint8_t[]> bytes = pages<uint8_t>(size);
  std::shared_ptr<History[]> words = pages<History>(size / 4 + 1);

  uint64_t start() const { return reinterpret_cast<uint64_t>(bytes.get()); }
  bool holds(uint64_t address, size_t count) const { return start() <= address && address - start() + count <= size; }
};

// The allocations, by their addresses, which are the same on the host and on the device.
struct Regions : std::map<uint64_t, Region> {
  const Region* holding(uint64_t address, size_t count) const {
    auto after = upper_bound(address);
    return after != begin() && (--after)->second.holds(address, count) ? &after->second : nullptr;
  }
};

}  // namespace ptx
