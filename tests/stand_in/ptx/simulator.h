// Runs PTX with no GPU: one block after another, and within a block each warp up to the next barrier.
//
// A race is found from who touched a word (warp.h), so it is found whether or not this order makes it do harm.
// It does not model what ptxas makes of the PTX, the caches, proxy fences, or races between the lanes of one warp.
#pragma once
#include "tensor_cores.h"
#include "transfers.h"

namespace ptx {

constexpr size_t END = -1;

inline void jump(Warp& warp, size_t target) {
  if (!warp.enabled) return;
  warp.parked[target] |= warp.enabled;
  warp.active &= ~warp.enabled;
}

inline const InstructionSet& instruction_set() {
  static const InstructionSet known = [] {
    InstructionSet set;
    add_arithmetic(set), add_transfers(set), add_tensor_cores(set);
    set["bra"] = set["bra.uni"] = [](Warp& warp, const Instruction& own) { jump(warp, own.operands[0].offset); };
    set["ret"] = [](Warp& warp, const Instruction&) { jump(warp, END); };
    set["bar.sync"] = [](Warp& warp, const Instruction&) { warp.require_all_lanes(), warp.at_barrier = true; };
    set["bar.warp.sync"] = [](Warp& warp, const Instruction&) { warp.require_all_lanes(); };
    set["griddepcontrol.wait"] = [](Warp& warp, const Instruction&) { warp.horizon = warp.block.launch.number; };
    set["griddepcontrol.launch_dependents"] = [](Warp& warp, const Instruction&) { warp.block.signal(warp.horizon); };
    return set;
  }();
  return known;
}

using Grid = std::array<uint32_t, 3>;

class Kernel {
 public:
  const Program program;

  explicit Kernel(const std::string& text) : program(text, instruction_set()) {}

  void run(Launch& launch, Grid grid, size_t shared_bytes, const std::vector<uint64_t>& arguments) {
    const uint64_t blocks = uint64_t(grid[0]) * grid[1] * grid[2];
    if (blocks >= Stamp::MANY_BLOCKS) throw Fault("the grid is too large for the simulator");
    if (files.empty()) make_registers();
    for (size_t k = 0; k < arguments.size(); k++) set(program.parameters[k].first, arguments[k]);
    set("%nctaid", grid);
    const Region shared{shared_bytes};
    for (uint32_t number = 0; number < blocks; number++) {
      set("%ctaid", {number % grid[0], number / grid[0] % grid[1], number / grid[0] / grid[1]});
      std::memset(shared.bytes.get(), 0xFF, shared.size);
      Block block{launch, shared, number};
      run(block);
    }
  }

 private:
  std::vector<std::vector<Register>> files;  // Each warp's registers.

  void make_registers() {
    Register unset;
    unset.fill(~uint64_t(0));
    files.assign(program.threads / LANES, std::vector<Register>(program.registers.size(), unset));
    for (const auto& [index, value] : program.numbers) set(index, value);
    if (const auto found = program.registers.find("%tid.x"); found != program.registers.end())
      for (int thread = 0; thread < program.threads; thread++)
        files[thread / LANES][found->second][thread % LANES] = thread;
  }

  void set(int index, uint64_t value) {
    for (std::vector<Register>& file : files) file[index].fill(value);
  }

  void set(const std::string& name, Grid values) {
    for (int axis = 0; axis < 3; axis++)
      if (const auto found = program.registers.find(name + '.' + "xyz"[axis]); found != program.registers.end())
        set(found->second, values[axis]);
  }

  void run(Block& block) {
    std::vector<Warp> warps;
    warps.reserve(files.size());
    for (std::vector<Register>& file : files) warps.push_back({block, file.data(), uint32_t(warps.size())});
    for (;; block.epoch++) {
      for (Warp& warp : warps) run(warp);
      if (std::ranges::any_of(warps, [&](const Warp& warp) { return warp.next != warps[0].next; }))
        throw Fault("the warps of a block do not meet at one barrier");
      if (warps[0].next == END) break;
      if (block.epoch + 1 == Stamp::IN_FLIGHT) throw Fault("the block does not end");
      block.launch.counts.barriers += warps.size();
      block.known.learn(std::exchange(block.acquired, {}));
    }
    if (!warps[0].products.idle()) throw Fault("a wgmma was never waited for");
    block.signal(warps[0].horizon);
  }

  // Up to a barrier or the end. The lanes that are furthest behind go first, so that all meet again.
  void run(Warp& warp) {
    for (warp.at_barrier = false; !warp.at_barrier;) {
      if (!warp.parked.empty()) {
        if (warp.active) warp.parked[warp.next] |= warp.active;
        std::tie(warp.next, warp.active) = *warp.parked.begin();
        warp.parked.erase(warp.parked.begin());
      }
      if (warp.next == END) return;
      const Instruction& instruction = program.code.at(warp.next++);
      warp.enabled = warp.active & (instruction.guard < 0 ? ALL_LANES : guarded(warp, instruction));
      warp.block.launch.counts.instructions++;
      try {
        instruction.effect(warp, instruction);
      } catch (const Fault& fault) {
        const std::string who = "block " + std::to_string(warp.block.number) + ", warp " + std::to_string(warp.number);
        throw Fault(fault.what() + (" (" + who + ": " + instruction.text.substr(0, 100) + ")"));
      }
    }
  }

  static uint32_t guarded(const Warp& warp, const Instruction& instruction) {
    uint32_t lanes = 0;
    for (int lane = 0; lane < LANES; lane++) lanes |= uint32_t(warp.registers[instruction.guard][lane] != 0) << lane;
    return instruction.negated ? ~lanes : lanes;
  }
};

}  // namespace ptx
