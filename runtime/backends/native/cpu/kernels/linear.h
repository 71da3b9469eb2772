// A linear layer, cut into tasks. ../packing.py lays out its weights. Results are always fp32.
#pragma once
#include "team.h"

#include <optional>

#include "amx.h"

// Some outputs, and the words of input outside which their weights are all 0. Declared in packing.py too.
struct Panel {
  int64_t column, outputs;
  int64_t first, end;  // The first is the start of a line.
  int64_t start;       // Of its weights, which end at the next panel's.
};

// A layer, or a stack of them. Declared in packing.py too.
struct Weights {
  int64_t inputs, outputs, precision, count;
  const Panel* panels;  // After those `count`, one more for the size of a layer.
  const uint32_t* words;
  const float* columns;  // For each layer: see `Result`.
};

struct Linear {
  const Weights& weights;
  const Rows &in, &out;
  Addend first, second;
  bool relu;
  Table runs;
};

// Rows of one layer of the stack. They stay in the second-level cache while all its panels pass.
struct Block {
  int64_t layer, row, rows;
};

constexpr int widest_panel(int64_t precision) {
  return LANES * (amx::COMPILED && precision != FP32 ? amx::VECTORS : TILE_VECTORS);
}

// Returns its multiply-adds.
template <Precision P>
int64_t linear(const Linear& layer, bool matrix_unit, std::vector<Block>& blocks, Crew crew) {
  constexpr int64_t BLOCK_BYTES = 250'000, CHUNK = 96;  // A task is a chunk of a block's rows, by a panel.
  const Weights& w = layer.weights;
  const int64_t words = ceil_div(w.inputs, P), size = w.panels[w.count].start, stride = layer.out.stride;
  const int64_t rows = layer.in.count, layers = layer.runs.data ? layer.runs.rows - 1 : 1;
  const bool on_unit = P != FP32 && matrix_unit && rows >= 8 * layers && rows * size >= 20'000;
  const bool listed = !on_unit && size >= 64 * stride && words >= 64;  // Shorter lists save less than they cost.
  const int64_t height = on_unit ? amx::ROWS : TILE_ROWS<P>;

  int64_t tallest = 0;
  blocks.clear();
  for (int64_t k = 0; k < layers; k++) {
    const int64_t first = layer.runs.data ? layer.runs[k] : 0, end = layer.runs.data ? layer.runs[k + 1] : rows;
    if (first == end) continue;
    // Threads that share out the rows each read all the weights, and otherwise all the rows.
    int64_t parts = ceil_div(4 * layer.in.stride * (end - first), BLOCK_BYTES);
    if (8 * (end - first) >= crew.size() * w.outputs && end - first > CHUNK / 2) parts = ceil_div(parts, crew.size()) * crew.size();
    const int64_t unit = on_unit ? amx::HALF : height, each = parts == 1 ? end - first : ceil_div(end - first, parts * unit) * unit;
    for (int64_t row = first; row < end; row += each) blocks.push_back({k, row, std::min(each, end - row)});
    tallest = std::max(tallest, each);
  }

  const int64_t chunks = ceil_div(tallest, CHUNK), tasks = w.count * chunks, count = blocks.size();
  std::atomic<int64_t> multiply_adds{0};
  crew.share(count * tasks, double(rows + 12 * count) * size, [&](Turn& turn) {
    Scratch<Operand> x;
    std::optional<amx::Unit> unit;
    Ahead ahead;
    int64_t held = -1, used = -1, done = 0;
    for (int64_t task; turn.next(task);) {
      const int64_t b = task / tasks, p = (task - b * tasks) / chunks, chunk = task - b * tasks - p * chunks;
      const Block& block = blocks[b];
      const Panel& panel = w.panels[p];
      const uint32_t* weights = w.words + block.layer * size;
      const int64_t row = chunk * CHUNK, end = std::min(block.rows, row + CHUNK);
      if (row >= end) continue;
      if (std::exchange(held, b) != b) {
        x->template convert<P>(layer.in, block.row, block.rows, height);
        if (listed) x->list_live_words(block.rows, height);
      }
      if (std::exchange(used, b * w.count + p) != b * w.count + p) {
        const auto start = [&](int64_t k) { return reinterpret_cast<const char*>(weights + w.panels[std::min(k, w.count)].start); };
        ahead = {start(p + 1), start(p + 2)};
      }
      const int64_t column = panel.column, vectors = panel.outputs / LANES;
      const Result result{layer.out[0] + column, w.columns + 3 * stride * block.layer + column, stride,
                          layer.first.from(column), layer.second.from(column), layer.relu};
      const Strip strip{*x, block.row, weights + panel.start, panel.first, panel.end, listed, result, ahead};
      int64_t read = (end - row) * (panel.end - panel.first);
      if (on_unit) {
        if (turn.watch || !unit) unit.reset(), unit.emplace();  // A signal's handler may have used the unit.
        if constexpr (P != FP32) (vectors > 1 ? amx::tiles<P, 2> : amx::tiles<P, 1>)(strip, row, end);
      } else {
        read = tiles<P, TILE_ROWS<P>, widest_panel(P) / LANES>(strip, row, end, vectors);
      }
      done += std::min(read * P, (end - row) * w.inputs) * std::clamp<int64_t>(w.outputs - column, 0, panel.outputs);
    }
    multiply_adds += done;
  });
  return multiply_adds;
}
