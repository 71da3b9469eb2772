// The instructions that work on each lane by itself. Approximate ones, such as ex2.approx, are exact here.
#pragma once
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>

#include "warp.h"

namespace ptx {

// A register's low bits as a T, and back.
template <class T>
T as(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(uint32_t(bits));
  else return T(bits);
}

inline uint64_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline uint64_t bits_of(std::integral auto value) { return value; }

template <class Function, class Result, class... Inputs>
Effect each_lane_of(Result (Function::*)(Inputs...) const) {
  return [](Warp& warp, const Instruction& instruction) {
    [&]<size_t... K>(std::index_sequence<K...>) {
      if (instruction.operands.size() != 1 + sizeof...(K)) throw Fault("the simulator does not know these operands");
      const Register* inputs[] = {&warp[instruction.operands[K + 1]]...};
      Register results, &out = warp[instruction.operands[0]];
      for (int lane = 0; lane < LANES; lane++) results[lane] = bits_of(Function()(as<Inputs>((*inputs[K])[lane])...));
      if (warp.enabled == ALL_LANES) out = results;
      else warp.for_each_lane([&](int lane) { out[lane] = results[lane]; });
    }
    (std::index_sequence_for<Inputs...>());
  };
}

// An instruction from a lambda, whose parameters give the operands' types.
template <class Function>
Effect each_lane(Function) {
  return each_lane_of(&Function::operator());
}

inline float flushed(float x) { return std::abs(x) < FLT_MIN ? std::copysign(0.f, x) : x; }
inline float from_bf16(uint16_t x) { return as<float>(uint32_t(x) << 16); }
inline uint16_t to_bf16(float x) {
  return std::isnan(x) ? 0x7FFF : (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16;
}

// mov also joins two halves, or takes them apart.
template <class Half>
void move(Warp& warp, const Instruction& instruction) {
  const std::vector<int>&to = instruction.operands[0].registers, &from = instruction.operands[1].registers;
  if (to.size() + from.size() > 3) throw Fault("the simulator does not know these operands");
  if (to.size() + from.size() == 2 && warp.enabled == ALL_LANES)
    return void(warp.registers[to[0]] = warp.registers[from[0]]);
  warp.for_each_lane([&](int lane) {
    uint64_t value = warp.registers[from[0]][lane];
    if (from.size() == 2) value = Half(value) | warp.registers[from[1]][lane] << 8 * sizeof(Half);
    for (size_t k = 0; k < to.size(); k++) warp.registers[to[k]][lane] = value >> 8 * sizeof(Half) * k;
  });
}

template <class T>
void add_comparisons(InstructionSet& set, const std::string& type) {
  set["setp.eq" + type] = each_lane([](T a, T b) { return a == b; });
  set["setp.ne" + type] = each_lane([](T a, T b) { return a < b || a > b; });
  set["setp.lt" + type] = each_lane([](T a, T b) { return a < b; });
  set["setp.le" + type] = each_lane([](T a, T b) { return a <= b; });
  set["setp.gt" + type] = each_lane([](T a, T b) { return a > b; });
  set["setp.ge" + type] = each_lane([](T a, T b) { return a >= b; });
}

// Those that differ with the sign.
template <class T>
void add_integers(InstructionSet& set, const std::string& type) {
  constexpr uint32_t BITS = 8 * sizeof(T);
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  add_comparisons<T>(set, type);
  set["min" + type] = each_lane([](T a, T b) { return std::min(a, b); });
  set["max" + type] = each_lane([](T a, T b) { return std::max(a, b); });
  set["shr" + type] = each_lane([](T a, uint32_t by) { return by < BITS ? T(a >> by) : T(a >> (BITS - 1) >> 1); });
  // The result fills a wider register as its own type says.
  set["cvt.s8" + type] = each_lane([](T a) { return int8_t(a); });
  set["cvt.u8" + type] = each_lane([](T a) { return uint8_t(a); });
  set["cvt.s16" + type] = each_lane([](T a) { return int16_t(a); });
  set["cvt.u16" + type] = each_lane([](T a) { return uint16_t(a); });
  set["cvt.s32" + type] = each_lane([](T a) { return int32_t(a); });
  set["cvt.u32" + type] = each_lane([](T a) { return uint32_t(a); });
  set["cvt.s64" + type] = set["cvt.u64" + type] = each_lane([](T a) { return Wide(a); });
  set["cvt.rn.f32" + type] = each_lane([](T a) { return float(a); });
  if constexpr (BITS < 64) {
    set["div" + type] = each_lane([](T a, T b) { return b ? Wide(a) / b : Wide(-1); });
    set["rem" + type] = each_lane([](T a, T b) { return b ? Wide(a) % b : Wide(-1); });
    set["mul.hi" + type] = each_lane([](T a, T b) { return Wide(a) * b >> BITS; });
    set["mul.wide" + type] = each_lane([](T a, T b) { return Wide(a) * b; });
    set["mad.wide" + type] = each_lane([](T a, T b, uint64_t c) { return Wide(a) * b + c; });
    set["bfe" + type] = each_lane(
        [](T a, uint8_t at, uint8_t count) { return Wide(uint64_t(a) << (64 - at - count)) >> (64 - count); });
  }
}

// Those whose low bits are the same for every width and sign.
inline void add_bits(InstructionSet& set, const std::string& width) {
  using Bits = uint64_t;
  set["add.s" + width] = each_lane([](Bits a, Bits b) { return a + b; });
  set["sub.s" + width] = each_lane([](Bits a, Bits b) { return a - b; });
  set["neg.s" + width] = each_lane([](Bits a) { return -a; });
  set["mul.lo.s" + width] = each_lane([](Bits a, Bits b) { return a * b; });
  set["mad.lo.s" + width] = each_lane([](Bits a, Bits b, Bits c) { return a * b + c; });
  set["and.b" + width] = each_lane([](Bits a, Bits b) { return a & b; });
  set["or.b" + width] = each_lane([](Bits a, Bits b) { return a | b; });
  set["xor.b" + width] = each_lane([](Bits a, Bits b) { return a ^ b; });
  set["not.b" + width] = each_lane([](Bits a) { return ~a; });
  set["shl.b" + width] = each_lane([](Bits a, uint32_t by) { return by < 64 ? a << by : 0; });
  set["selp.b" + width] = set["selp.f32"] = each_lane([](Bits a, Bits b, bool first) { return first ? a : b; });
  set["mov.b" + width] = set["mov.u" + width] = width == "64" ? move<uint32_t> : move<uint16_t>;
  set["ld.param.b" + width] = set["mov.b" + width];
  for (const std::string test : {"setp.eq", "setp.ne"}) set[test + ".b" + width] = set[test + ".u" + width];
}

// From sm 100 on, a 64-bit register may hold two reals.
template <class... Pairs>
uint64_t on_both(auto function, Pairs... pairs) {
  return bits_of(function(as<float>(pairs)...)) | bits_of(function(as<float>(pairs >> 32)...)) << 32;
}

inline void add_reals(InstructionSet& set) {
  add_comparisons<float>(set, ".f32");
  set["setp.equ.f32"] = each_lane([](float a, float b) { return !(a < b || a > b); });
  set["setp.neu.f32"] = each_lane([](float a, float b) { return a != b; });
  set["setp.ltu.f32"] = each_lane([](float a, float b) { return !(a >= b); });
  set["setp.leu.f32"] = each_lane([](float a, float b) { return !(a > b); });
  set["setp.gtu.f32"] = each_lane([](float a, float b) { return !(a <= b); });
  set["setp.geu.f32"] = each_lane([](float a, float b) { return !(a < b); });
  set["setp.num.f32"] = each_lane([](float a, float b) { return !std::isunordered(a, b); });
  set["setp.nan.f32"] = each_lane([](float a, float b) { return std::isunordered(a, b); });

  set["add.f32"] = each_lane([](float a, float b) { return a + b; });
  set["sub.f32"] = each_lane([](float a, float b) { return a - b; });
  set["mul.f32"] = each_lane([](float a, float b) { return a * b; });
  set["div.full.f32"] = each_lane([](float a, float b) { return a / b; });
  set["div.approx.ftz.f32"] = each_lane([](float a, float b) { return flushed(flushed(a) * flushed(1 / flushed(b))); });
  set["fma.rn.f32"] = each_lane([](float a, float b, float c) { return std::fma(a, b, c); });
  set["fma.rn.ftz.f32"] =
      each_lane([](float a, float b, float c) { return flushed(std::fma(flushed(a), flushed(b), flushed(c))); });
  set["add.f32x2"] = each_lane([](uint64_t a, uint64_t b) { return on_both(std::plus(), a, b); });
  set["sub.f32x2"] = each_lane([](uint64_t a, uint64_t b) { return on_both(std::minus(), a, b); });
  set["mul.f32x2"] = each_lane([](uint64_t a, uint64_t b) { return on_both(std::multiplies(), a, b); });
  set["fma.rn.f32x2"] = each_lane([](uint64_t a, uint64_t b, uint64_t c) { return on_both(fmaf, a, b, c); });
  set["neg.f32"] = each_lane([](float a) { return -a; });
  set["abs.f32"] = each_lane([](float a) { return std::abs(a); });
  set["min.f32"] = each_lane([](float a, float b) { return a < b || std::isnan(b) ? a : b; });
  set["max.f32"] = each_lane([](float a, float b) { return a > b || std::isnan(b) ? a : b; });
  set["max.NaN.f32"] = each_lane([](float a, float b) { return a > b || std::isnan(a) ? a : b; });
  set["sqrt.rn.f32"] = each_lane([](float a) { return std::sqrt(a); });
  set["sqrt.approx.ftz.f32"] = each_lane([](float a) { return std::sqrt(flushed(a)); });
  set["ex2.approx.f32"] = each_lane([](float a) { return std::exp2(a); });

  set["cvt.rmi.ftz.f32.f32"] = each_lane([](float a) { return std::floor(flushed(a)); });
  set["cvt.rzi.s32.f32"] =
      each_lane([](float a) { return a != a ? 0 : int32_t(std::clamp<double>(a, INT32_MIN, INT32_MAX)); });
  set["cvt.rna.tf32.f32"] =
      each_lane([](float a) { return std::isfinite(a) ? (bits_of(a) + 0x1000) & ~0x1FFF : bits_of(a); });
  set["cvt.f32.bf16"] = each_lane([](uint16_t a) { return from_bf16(a); });
  set["cvt.rn.bf16.f32"] = each_lane([](float a) { return to_bf16(a); });
  set["cvt.rn.bf16x2.f32"] =
      each_lane([](float high, float low) { return uint32_t(to_bf16(high)) << 16 | to_bf16(low); });
}

inline void add_arithmetic(InstructionSet& set) {
  add_integers<int8_t>(set, ".s8"), add_integers<uint8_t>(set, ".u8");
  add_integers<int16_t>(set, ".s16"), add_integers<uint16_t>(set, ".u16");
  add_integers<int32_t>(set, ".s32"), add_integers<uint32_t>(set, ".u32");
  add_integers<int64_t>(set, ".s64"), add_integers<uint64_t>(set, ".u64");
  for (const char* width : {"16", "32", "64"}) add_bits(set, width);
  add_reals(set);
  set["abs.s32"] = each_lane([](int32_t a) { return std::abs(int64_t(a)); });
  set["prmt.b32"] = each_lane([](uint32_t a, uint32_t b, uint32_t which) {  // Four of the eight bytes, or their signs.
    uint32_t result = 0;
    for (int k = 0; k < 4; k++, which >>= 4) {
      const int8_t byte = (uint64_t(b) << 32 | a) >> 8 * (which & 7);
      result |= uint32_t(uint8_t(which & 8 ? byte >> 7 : byte)) << 8 * k;
    }
    return result;
  });
  set["mov.pred"] = each_lane([](bool a) { return a; });
  set["not.pred"] = each_lane([](bool a) { return !a; });
  for (const std::string logic : {"and", "or", "xor"}) set[logic + ".pred"] = set[logic + ".b32"];
}

}  // namespace ptx
