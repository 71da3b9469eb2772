// mma and wgmma, in TF32 and bf16. As tensor cores do, they drop the spare bits of a TF32, and round towards zero.
//
// A warp multiplies 16 rows. The inner dimension is 8 words long, and a word holds one TF32 or two bf16.
#pragma once
#include "arithmetic.h"

namespace ptx {

constexpr int MOST_COLUMNS = 256;

template <int PER_WORD>
struct Factors {
  static constexpr int DEPTH = 8 * PER_WORD;
  double left[16][DEPTH], right[DEPTH][MOST_COLUMNS];

  static double number(uint32_t word, int k) {
    return PER_WORD == 1 ? as<float>(word & ~0x1FFF) : from_bf16(word >> 16 * k);
  }

  void set_left(int row, int at, uint32_t word) {
    for (int k = 0; k < PER_WORD; k++) left[row][PER_WORD * at + k] = number(word, k);
  }

  void set_right(int column, int at, uint32_t word) {
    for (int k = 0; k < PER_WORD; k++) right[PER_WORD * at + k][column] = number(word, k);
  }

  void left_from_registers(Warp& warp, const std::vector<int>& from) {
    for (int k = 0; k < 4; k++)
      for (int lane = 0; lane < LANES; lane++)
        set_left(lane / 4 + k % 2 * 8, lane % 4 + k / 2 * 4, warp.registers[from[k]][lane]);
  }

  // Each four registers hold 16 x 8 results.
  void multiply(Warp& warp, const std::vector<int>& to, const std::vector<int>* addends) const {
    for (size_t first = 0; first < to.size(); first += 4) {
      double sums[16][8] = {};
      for (int k = 0; k < DEPTH; k++)
        for (int row = 0; row < 16; row++)
#pragma GCC unroll 1  // So that this is the loop that becomes a vector.
          for (int column = 0; column < 8; column++) sums[row][column] += left[row][k] * right[k][2 * first + column];
      for (int k = 0; k < 4; k++) {
        const Register before = addends ? warp.registers[(*addends)[first + k]] : Register{};
        const double* own = &sums[k / 2 * 8][k % 2];
        Register& after = warp.registers[to[first + k]];
        for (int lane = 0; lane < LANES; lane++)
          after[lane] = bits_of(truncated(own[2 * lane] + as<float>(before[lane])));
      }
    }
  }

  // A double has 29 more bits than a float.
  static float truncated(double x) { return std::bit_cast<double>(std::bit_cast<uint64_t>(x) >> 29 << 29); }
};

// mma {results}, {left}, {right}, {addends}
template <int PER_WORD>
void multiply_in_a_warp(Warp& warp, const Instruction& instruction) {
  warp.require_all_lanes();
  const std::vector<Operand>& operands = instruction.operands;
  Factors<PER_WORD> factors;
  factors.left_from_registers(warp, operands[1].registers);
  for (int k = 0; k < 2; k++)
    for (int lane = 0; lane < LANES; lane++)
      factors.set_right(lane / 4, lane % 4 + 4 * k, warp.registers[operands[2].registers[k]][lane]);
  factors.multiply(warp, operands[0].registers, &operands[3].registers);
}

// Calls set(row, at, word) on some rows of the swizzled matrix in shared memory that a descriptor describes.
inline void read_described(Warp& warp, uint64_t descriptor, int first_row, int rows, auto&& set) {
  const uint32_t start = (descriptor & 0x3FFF) << 4, eight_rows = (descriptor >> 32 & 0x3FFF) << 4;
  const uint32_t swizzle = descriptor >> 62, row_bytes = 256 >> swizzle;
  if (!swizzle || descriptor >> 49 & 7) throw Fault("the simulator does not know this kind of descriptor");
  for (int k = 0; k < 2 * rows; k++) {
    const int row = first_row + k / 2, half = k % 2;
    uint32_t address = start + row / 8 * eight_rows + row % 8 * row_bytes + 16 * half;
    address ^= (address >> 7 & (row_bytes / 16 - 1)) << 4;
    const auto* words = reinterpret_cast<const uint32_t*>(warp.locate<SHARED>(address, 16).bytes);
    for (int at = 0; at < 4; at++) set(k / 2, 4 * half + at, words[at]);
    warp.products.open.push_back({address, 16, warp.block.epoch});
  }
}

// wgmma {results}, {left} or its descriptor, right's descriptor, whether to add, two signs, and two transposes in bf16.
template <int PER_WORD>
void multiply_in_a_group(Warp& warp, const Instruction& instruction) {
  warp.require_all_lanes();
  const std::vector<Operand>& operands = instruction.operands;
  for (size_t k = 4; k < operands.size(); k++)
    if (warp[operands[k]][0] != (k < 6)) throw Fault("the simulator does not know a negated or transposed factor");
  const std::vector<int>& results = operands[0].registers;
  Factors<PER_WORD> factors;
  if (operands[1].registers.size() > 1) {
    factors.left_from_registers(warp, operands[1].registers);
    for (int index : operands[1].registers) warp.factors.open.push_back({index, warp.registers[index]});
  } else {
    read_described(warp, warp[operands[1]][0], warp.number % 4 * 16, 16,
                   [&](auto... word) { factors.set_left(word...); });
  }
  read_described(warp, warp[operands[2]][0], 0, 2 * results.size(), [&](auto... word) { factors.set_right(word...); });
  factors.multiply(warp, results, warp[operands[3]][0] ? &results : nullptr);
}

// The factors may be read at any time from the wgmma until here. So they must have been ready then, and be unchanged.
inline void wait_for_products(Warp& warp, const Instruction& instruction) {
  warp.products.wait(warp[instruction.operands[0]][0], [&](SharedBytes piece) {
    warp.read<SHARED>(piece.address, piece.bytes);
    if (warp.locate<SHARED>(piece.address, piece.bytes).first->written.epoch >= piece.epoch)
      throw Fault("race in shared memory: a write and a wgmma that may have been reading");
  });
  warp.factors.wait(warp[instruction.operands[0]][0], [&](const LentRegister& lent) {
    if (warp.registers[lent.index] != lent.value) throw Fault("race on a register that a wgmma may have been reading");
  });
}

inline void add_tensor_cores(InstructionSet& set) {
  set["mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"] = multiply_in_a_warp<1>;
  set["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = multiply_in_a_warp<2>;
  for (int columns = 8; columns <= MOST_COLUMNS; columns += 8) {
    const std::string start = "wgmma.mma_async.sync.aligned.m64n" + std::to_string(columns);
    set[start + "k8.f32.tf32.tf32"] = multiply_in_a_group<1>;
    set[start + "k16.f32.bf16.bf16"] = multiply_in_a_group<2>;
  }
  set["wgmma.commit_group.sync.aligned"] = [](Warp& warp, const Instruction&) {
    warp.products.commit(), warp.factors.commit();
  };
  set["wgmma.wait_group.sync.aligned"] = wait_for_products;
  // What these order is not modelled.
  set["wgmma.fence.sync.aligned"] = set["fence.proxy.async.shared::cta"] = [](Warp&, const Instruction&) {};
}

}  // namespace ptx
