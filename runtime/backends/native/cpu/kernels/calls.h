// The calls that ../calls.py lists, and the registers that hold their results.
#pragma once
#include "indices.h"
#include "max_product.h"
#include "pointwise.h"
#include "reductions.h"
#include "weights.h"

// As in calls.py.
enum Kind {
  INPUT, CONSTANT, DIAGONAL, POSITION, OUTPUT,
  COLOURS, DISTINCT, FIRST_COLOURS, SPREAD, TAKE, GROUP, INDEX,
  LINEAR, POINTWISE, LAYER_NORM, PICK, JOIN, RESHAPE, SCATTER, REDUCE, STANDARDISE, PRODUCT, DOT, SOFTMAX, MIX,
  START, PROPAGATE, CORRECT, SCORE,
  KINDS,
};

struct Call {
  static constexpr int VALUES = 3, LIST = 2 * VALUES;

  Kind kind;
  int64_t width, mode, number, out = 0;
  // Each value, then the list through which each is read, then one more list. They are registers, or -1.
  std::array<int64_t, LIST + 1> reads;
  bool relu;
  float scalar;
  Axes axes;
  std::vector<int32_t> wholes;  // The positions that a spread follows, the columns of a pick, or a constant list.
  Rows reals;                   // A constant, or a layer norm's columns.

  // Until `choose_registers` has run, `reads` holds the positions of earlier calls.
  Call(const Node& call, int64_t position)
      : kind(Kind(call["kind"].whole(0, KINDS - 1))),
        width(call["width"].whole()),
        mode(call["mode"].whole_or(0)),
        number(call["number"].whole_or(0, -1)),
        relu(call["relu"].truth()),
        scalar(call["scalar"] ? call["scalar"].real() : 0),
        axes(call["axes"].array<int32_t>()),
        wholes(call["wholes"].array<int32_t>()) {
    const std::vector<Node>& earlier = call["reads"].list();
    sound(earlier.size() == reads.size() && axes.size() <= 8, "calls");
    for (size_t k = 0; k < reads.size(); k++) reads[k] = earlier[k].whole(-1, position - 1);
    if (const Span<float> given = call["reals"].array<float>(); given.size) {
      sound(width && given.size % width == 0, "constants");
      reals.shape(given.size / width, width);
      std::fill(reals[0], reals[reals.count], 0.f);
      for (int64_t row = 0; row < reals.count; row++) std::copy_n(given.data + row * width, width, reals[row]);
    }
    if (kind == MIX) sound(int64_t(wholes.size()) == width, "calls"), wholes.resize(in_lines(width));
  }
};

// Gives each call a register, and reuses one once its value is no longer needed. Returns the number of registers.
inline int64_t choose_registers(std::vector<Call>& calls) {
  std::vector<size_t> last_use(calls.size());
  for (size_t k = 0; k < calls.size(); k++) {
    last_use[k] = k;
    for (const int64_t earlier : calls[k].reads)
      if (earlier >= 0) last_use[earlier] = k;
  }
  for (size_t k = calls.size(); k--;)
    if (const int64_t x = calls[k].reads[0]; calls[k].kind == RESHAPE && x >= 0)  // It may lie in its operand's memory.
      last_use[x] = std::max(last_use[x], last_use[k]);

  std::vector<std::vector<size_t>> ending(calls.size());
  for (size_t k = 0; k < calls.size(); k++) ending[last_use[k]].push_back(k);
  std::vector<int64_t> free;
  int64_t count = 0;
  for (size_t k = 0; k < calls.size(); k++) {
    if (free.empty()) free.push_back(count++);
    calls[k].out = free.back(), free.pop_back();
    for (int64_t& earlier : calls[k].reads) earlier = earlier < 0 ? -1 : calls[earlier].out;
    for (const size_t ended : ending[k]) free.push_back(calls[ended].out);
  }
  return count;
}
