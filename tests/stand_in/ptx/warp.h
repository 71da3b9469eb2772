// A launch, its blocks and their warps; and the rule by which two accesses to one word are a race.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>

#include "memory.h"
#include "program.h"

namespace ptx {

constexpr int LANES = 32;
constexpr uint32_t ALL_LANES = ~0u;
using Register = std::array<uint64_t, LANES>;

// What an atomic has handed over: for each block, the epoch before which its accesses are known to be done.
struct Knowledge : std::map<uint32_t, uint32_t> {
  void learn(const Knowledge& other) {
    for (const auto& [block, epoch] : other) (*this)[block] = std::max((*this)[block], epoch);
  }
};

// Each counts once for a whole warp.
struct Counts {
  int64_t instructions = 0, barriers = 0, global_loads = 0;
};

struct Launch {
  const Regions& memory;
  uint32_t number;
  uint32_t horizon;                        // All launches before this one are done when it starts.
  uint32_t next_horizon = horizon;         // The same, for a next launch that may start early.
  std::map<uint64_t, Knowledge> released;  // By the address of the atomic.
  Counts counts;
};

struct Block {
  Launch& launch;
  const Region& shared;
  uint32_t number, epoch = 0;
  Knowledge known, acquired;  // What one thread has acquired, all know after the next barrier.
  bool has_signalled = false;

  // A dependent launch may start once every block has signalled or ended.
  void signal(uint32_t horizon) {
    if (!std::exchange(has_signalled, true)) launch.next_horizon = std::max(launch.next_horizon, horizon);
  }
};

struct SharedBytes {
  uint32_t address, bytes, epoch;
};

struct LentRegister {
  int index;
  Register value;
};

// Work that goes on in the background, until the warp waits for it.
template <class Piece>
struct Background {
  std::vector<Piece> open;
  std::deque<std::vector<Piece>> groups;

  void commit() { groups.push_back(std::exchange(open, {})); }

  void wait(size_t groups_left, auto&& finish) {
    for (; groups.size() > groups_left; groups.pop_front()) std::ranges::for_each(groups.front(), finish);
  }

  bool idle() const { return open.empty() && std::ranges::all_of(groups, &std::vector<Piece>::empty); }
};

enum Space { GLOBAL, SHARED };

struct Warp {
  Block& block;
  Register* registers;
  uint32_t number, horizon = block.launch.horizon;
  size_t next = 0;                    // The instruction.
  uint32_t active = ALL_LANES;        // The lanes that are there.
  uint32_t enabled = ALL_LANES;       // Those of them whose guard holds.
  std::map<size_t, uint32_t> parked;  // The lanes that a branch has sent elsewhere, by where.
  bool at_barrier = false;
  Background<SharedBytes> copies, products;
  Background<LentRegister> factors;
  const Region* last_region = nullptr;

  Register& operator[](const Operand& operand) { return registers[operand.registers[0]]; }

  void for_each_lane(auto&& visit) const {
    for (uint32_t left = enabled; left; left &= left - 1) visit(std::countr_zero(left));
  }

  void require_all_lanes() const {
    if (enabled != ALL_LANES) throw Fault("only some lanes of a warp reach an instruction that needs them all");
  }

  template <Space SPACE>
  uint64_t address(const Operand& operand, int lane) {
    const uint64_t sum = (*this)[operand][lane] + operand.offset;
    return SPACE == SHARED ? uint32_t(sum) : sum;
  }

  Stamp stamp(uint64_t address = 0, size_t bytes = 4) const {
    return {block.launch.number, block.number, block.epoch, number,
            bytes < 4 ? ((1u << bytes) - 1) << address % 4 : 15};
  }

  struct Place {
    uint8_t* bytes;
    History *first, *end;
  };

  template <Space SPACE>
  Place locate(uint64_t address, size_t bytes) {
    if (address & (bytes - 1)) throw Fault("misaligned access");
    const Region* region = SPACE == SHARED ? &block.shared : last_region;
    if (SPACE == SHARED) address += region->start() - SHARED_START;
    if (!region || !region->holds(address, bytes)) {
      if (SPACE == SHARED) throw Fault("out of bounds in shared memory");
      if (!(region = last_region = block.launch.memory.holding(address, bytes))) throw Fault("out of bounds");
    }
    History* first = &region->words[(address - region->start()) / 4];
    return {reinterpret_cast<uint8_t*>(address), first, first + (bytes + 3) / 4};
  }

  template <Space SPACE>
  uint8_t* read(uint64_t address, size_t bytes) {
    const Place place = locate<SPACE>(address, bytes);
    update(place, [&, mine = stamp(address, bytes)](History word) {
      if (mine.bytes & word.written.bytes && !follows<SPACE>(word.written))
        race<SPACE>("a read", "a write", word.written);
      // One stamp stands for all the reads that are not known to be done.
      Stamp all = mine;
      if (word.read.launch == mine.launch && !follows<SPACE>(word.read)) {
        word.read.block == mine.block ? all.warp = Stamp::MANY_WARPS : all.block = Stamp::MANY_BLOCKS;
        all.bytes |= word.read.bytes;
      }
      return History{word.written, all};
    });
    return place.bytes;
  }

  template <Space SPACE>
  void write(uint64_t address, const void* data, size_t bytes, bool in_background = false) {
    const Place place = locate<SPACE>(address, bytes);
    update(place, [&, mine = stamp(address, bytes)](History word) {
      if (mine.bytes & word.read.bytes && !follows<SPACE>(word.read)) race<SPACE>("a write", "a read", word.read);
      if (mine.bytes & word.written.bytes && !follows<SPACE>(word.written)) {
        // Where several warps hold one value, each stores it.
        const bool together = word.written.launch == mine.launch && word.written.epoch == mine.epoch && !in_background;
        if (!together || std::memcmp(place.bytes, data, bytes)) race<SPACE>("a write", "a write", word.written);
      }
      word.written = mine;
      if (in_background) word.written.epoch = Stamp::IN_FLIGHT;
      return word;
    });
    std::memcpy(place.bytes, data, bytes);
  }

 private:
  // The words of one access mostly have one history, which is then judged once.
  static void update(const Place& place, auto&& next) {
    for (History* word = place.first; word < place.end;) {
      const History before = *word, after = next(before);
      while (word < place.end && !std::memcmp(word, &before, sizeof before)) *word++ = after;
    }
  }

  // Whether that access is sure to be over, in whatever order the GPU runs launches, blocks and warps.
  template <Space SPACE>
  bool follows(Stamp other) const {
    if (other.launch != block.launch.number) return SPACE == SHARED || other.launch < horizon;
    if (other.block == block.number)
      return other.epoch < block.epoch || (other.epoch == block.epoch && other.warp == number);
    if (SPACE == SHARED) return true;  // An earlier block's leavings.
    const auto known = block.known.find(other.block);
    return known != block.known.end() && other.epoch < known->second;
  }

  template <Space SPACE>
  [[noreturn]] void race(const std::string& ours, const std::string& theirs, Stamp other) const {
    const char* whose = other.launch != block.launch.number ? " by an earlier launch, which may still be running"
                        : other.block != block.number       ? " by another block"
                        : other.epoch == Stamp::IN_FLIGHT   ? " by a copy that was not waited for"
                                                            : " by another warp, with no barrier between them";
    throw Fault("race in " + std::string(SPACE == SHARED ? "shared" : "global") + " memory: " + ours + " and " +
                theirs + whose);
  }
};

}  // namespace ptx
