// The instructions that move data: to and from memory, and between the lanes of a warp.
#pragma once
#include "arithmetic.h"

namespace ptx {

template <Space SPACE, class T>
void load(Warp& warp, const Instruction& instruction) {
  const std::vector<int>& to = instruction.operands[0].registers;
  warp.block.launch.counts.global_loads += SPACE == GLOBAL;
  warp.for_each_lane([&](int lane) {
    const uint64_t address = warp.address<SPACE>(instruction.operands[1], lane);
    const T* values = reinterpret_cast<const T*>(warp.read<SPACE>(address, sizeof(T) * to.size()));
    for (int each : to) warp.registers[each][lane] = *values++;
  });
}

template <Space SPACE, class T>
void store(Warp& warp, const Instruction& instruction) {
  const std::vector<int>& from = instruction.operands[1].registers;
  warp.for_each_lane([&](int lane) {
    T values[4], *value = values;
    for (int each : from) *value++ = warp.registers[each][lane];
    warp.write<SPACE>(warp.address<SPACE>(instruction.operands[0], lane), values, sizeof(T) * from.size());
  });
}

// cp.async [shared], [global], bytes, bytes that are read. The rest are zeros.
inline void start_copy(Warp& warp, const Instruction& instruction) {
  const std::vector<Operand>& operands = instruction.operands;
  warp.block.launch.counts.global_loads++;
  warp.for_each_lane([&](int lane) {
    const uint32_t to = warp.address<SHARED>(operands[0], lane), bytes = warp[operands[2]][lane];
    uint8_t data[16] = {};
    if (const uint32_t real = warp[operands.back()][lane])
      std::memcpy(data, warp.read<GLOBAL>(warp.address<GLOBAL>(operands[1], lane), bytes), std::min(real, bytes));
    warp.write<SHARED>(to, data, bytes, true);
    warp.copies.open.push_back({to, bytes, warp.block.epoch});
  });
}

inline void wait_for_copies(Warp& warp, const Instruction& instruction) {
  warp.copies.wait(warp[instruction.operands[0]][0], [&](SharedBytes piece) {
    const Warp::Place place = warp.locate<SHARED>(piece.address, piece.bytes);
    for (History* word = place.first; word < place.end; word++) word->written = warp.stamp();
  });
}

// Each register is a matrix of 8 x 8 halves. Lane 8 m + r points at row r of matrix m, which lanes 4 r to 4 r + 3 hold.
inline void load_matrices(Warp& warp, const Instruction& instruction) {
  warp.require_all_lanes();
  const std::vector<int>& to = instruction.operands[0].registers;
  uint32_t rows[LANES][4];
  for (size_t row = 0; row < 8 * to.size(); row++)
    std::memcpy(rows[row], warp.read<SHARED>(warp.address<SHARED>(instruction.operands[1], row), 16), 16);
  for (size_t m = 0; m < to.size(); m++)
    for (int lane = 0; lane < LANES; lane++) warp.registers[to[m]][lane] = rows[8 * m + lane / 4][lane % 4];
}

inline void store_matrices(Warp& warp, const Instruction& instruction) {
  warp.require_all_lanes();
  const std::vector<int>& from = instruction.operands[1].registers;
  for (size_t row = 0; row < 8 * from.size(); row++) {
    uint32_t words[4];
    std::copy_n(&warp.registers[from[row / 8]][row % 8 * 4], 4, words);
    warp.write<SHARED>(warp.address<SHARED>(instruction.operands[0], row), words, 16);
  }
}

// With acq_rel it hands on what the block did before its last barrier, and takes over what others have handed on.
template <bool ORDERS>
void atomic_add(Warp& warp, const Instruction& instruction) {
  warp.for_each_lane([&](int lane) {
    const uint64_t address = warp.address<GLOBAL>(instruction.operands[1], lane);
    uint32_t& value = *reinterpret_cast<uint32_t*>(warp.read<GLOBAL>(address, 4));
    warp[instruction.operands[0]][lane] = std::exchange(value, value + warp[instruction.operands[2]][lane]);
    if (!ORDERS) return;
    Block& block = warp.block;
    Knowledge& handed = block.launch.released[address];
    block.acquired.learn(handed);
    handed.learn(block.known);
    handed[block.number] = block.epoch;
  });
}

// shfl.sync result, value, lane or distance, 31, -1: over the whole warp.
template <bool BUTTERFLY>
void shuffle(Warp& warp, const Instruction& instruction) {
  warp.require_all_lanes();
  if (warp[instruction.operands[3]][0] != LANES - 1) throw Fault("the simulator does not know these operands");
  const Register values = warp[instruction.operands[1]], others = warp[instruction.operands[2]];
  for (int lane = 0; lane < LANES; lane++)
    warp[instruction.operands[0]][lane] = values[(others[lane] ^ (BUTTERFLY ? lane : 0)) % LANES];
}

template <class Function>
Effect over_the_warp(Function) {
  return [](Warp& warp, const Instruction& instruction) {
    warp.require_all_lanes();
    const Register& values = warp[instruction.operands[1]];
    int32_t result = values[0];
    for (int lane = 1; lane < LANES; lane++) result = Function()(result, values[lane]);
    warp[instruction.operands[0]].fill(result);
  };
}

template <class T>
void add_loads_and_stores(InstructionSet& set) {
  for (std::string type : {"", ".v2", ".v4"}) {
    type += ".b" + std::to_string(8 * sizeof(T));
    set["ld.global" + type] = set["ld.global.cg" + type] = load<GLOBAL, T>;
    set["st.global" + type] = store<GLOBAL, T>;
    set["ld.shared" + type] = load<SHARED, T>;
    set["st.shared" + type] = store<SHARED, T>;
  }
}

inline void add_transfers(InstructionSet& set) {
  add_loads_and_stores<uint8_t>(set), add_loads_and_stores<uint16_t>(set);
  add_loads_and_stores<uint32_t>(set), add_loads_and_stores<uint64_t>(set);
  set["cp.async.ca.shared.global"] = set["cp.async.cg.shared.global"] = start_copy;
  set["cp.async.commit_group"] = [](Warp& warp, const Instruction&) { warp.copies.commit(); };
  set["cp.async.wait_group"] = wait_for_copies;
  for (const std::string count : {"x1", "x2", "x4"}) {
    set["ldmatrix.sync.aligned.m8n8." + count + ".shared.b16"] = load_matrices;
    set["stmatrix.sync.aligned.m8n8." + count + ".shared.b16"] = store_matrices;
  }
  set["atom.global.gpu.acq_rel.add.u32"] = atomic_add<true>;
  set["atom.global.gpu.relaxed.add.u32"] = atomic_add<false>;
  set["shfl.sync.bfly.b32"] = shuffle<true>;
  set["shfl.sync.idx.b32"] = shuffle<false>;
  set["redux.sync.add.s32"] = over_the_warp([](uint32_t a, uint32_t b) { return a + b; });
  set["redux.sync.max.s32"] = over_the_warp([](int32_t a, int32_t b) { return std::max(a, b); });
  set["redux.sync.xor.b32"] = over_the_warp([](int32_t a, int32_t b) { return a ^ b; });
}

}  // namespace ptx
