// A linear layer, cut into tasks. Results are always fp32.
//
// Two kinds of zeros are skipped, which changes no answer: inputs that are 0 in all rows of a tile (operand.h), and
// weights outside the blocks of a block-diagonal matrix (weights.h).
#pragma once
#include "team.h"
#include "weights.h"

// Rows of one layer of the stack. They stay in the second-level cache while all its panels pass.
struct Block {
  int64_t layer, row, rows;
};

struct Linear {
  const Weights& weights;
  const Rows &in, &out;
  Source first, second;
  bool relu;
  Table by;  // Each row's layer, if there is a stack.

  int64_t runs() const {
    int64_t count = 1;
    for (int64_t row = 1; row < by.rows; row++) count += by[row] != by[row - 1];
    return count;
  }

  // Cuts the rows into blocks of whole tiles, which are HEIGHT rows high. Returns the rows of the tallest block.
  template <int64_t HEIGHT>
  int64_t cut(int threads, std::vector<Block>& blocks) const {
    int64_t tallest = 0;
    blocks.clear();
    for (int64_t start = 0, rows; start < in.count; start += rows) {
      const int64_t k = by.data ? by[start] : 0;
      for (rows = by.data ? 1 : in.count; start + rows < in.count && by[start + rows] == k;) rows++;
      int64_t parts = ceil_div(4 * in.stride * rows, 250'000);
      // Threads that share out the rows each read all the weights, and otherwise all the rows.
      if (rows * weights.size() > Workers::WORTH_SHARING &&
          rows >= threads * std::max<int64_t>(24, weights.outputs / 8))
        parts = ceil_div(parts, threads) * threads;
      const int64_t each = parts <= 1 ? rows : ceil_div(rows, parts * HEIGHT) * HEIGHT;
      for (int64_t row = 0; row < rows; row += each) blocks.push_back({k, start + row, std::min(each, rows - row)});
      tallest = std::max(tallest, each);
    }
    return tallest;
  }

  Result result(const Block& block, int64_t column) const {
    const float* columns = weights.columns.data() + 3 * out.stride * block.layer;
    return {out[0] + column, columns + column, out.stride, first.from(column), second.from(column), relu};
  }
};

// A task is a chunk of a block's rows, by a panel. Returns the multiply-adds that it did not skip.
template <Precision P>
int64_t linear(const Linear& layer, bool matrix_unit, std::vector<Block>& blocks, Workers workers) {
  const Weights& w = layer.weights;
  const int64_t rows = layer.in.count, size = w.size();
  const bool on_unit = P != FP32 && matrix_unit && rows >= 4 * layer.runs() && rows * size >= 20'000;
  const bool listed = !on_unit && size >= 48 * layer.out.stride;  // Shorter lists save less than they cost.
  const int64_t tallest =
      on_unit ? layer.cut<amx::HALF>(workers.size(), blocks) : layer.cut<TILE_ROWS<P>>(workers.size(), blocks);
  const int64_t chunk = listed ? 48 : 96, chunks = ceil_div(tallest, chunk),
                panels = w.panels.size() - 1;  // Of whole tiles.

  std::atomic<int64_t> multiply_adds{0};
  workers.share(blocks.size() * panels * chunks, double(rows + 12 * blocks.size()) * size, [&](Turn& turn) {
    Scratch<Operand> x;
    std::optional<amx::Unit> unit;
    Ahead ahead;
    int64_t prepared = -1, begun = -1, done = 0;
    for (int64_t task; turn.next(task);) {
      const int64_t pass = chunks == 1 ? task : task / chunks, b = panels == 1 ? pass : pass / panels;
      const Block& block = blocks[b];
      const Panel* panel = &w.panels[pass - b * panels];
      const uint32_t* weights = w.words + block.layer * size;
      const int64_t row = (task - pass * chunks) * chunk, end = std::min(block.rows, row + chunk);
      if (row >= end) continue;
      if (std::exchange(prepared, b) != b) {
        x->template convert<P>(layer.in, block.row, block.rows, amx::HALF);
        if (listed) x->list_live_words(block.rows, TILE_ROWS<P>);
      }
      if (std::exchange(begun, pass) != pass)
        ahead = {weights + panel[1].start, weights + std::min(panel + 1, &w.panels[panels - 1])[1].start};

      const Result result = layer.result(block, panel->column);
      const Strip strip{*x, block.row, weights + panel->start, panel->first, panel->end, listed, result, ahead};
      int64_t words = (end - row) * (panel->end - panel->first);
      if (!on_unit) {
        words = tiles<P, TILE_ROWS<P>, widest_panel(P) / LANES>(strip, row, end, panel->outputs / LANES);
      } else if constexpr (P != FP32) {
        if (!unit || turn.watch) unit.emplace();  // A signal's handler may have used it.
        (panel->outputs > LANES ? amx::tiles<P, 2> : amx::tiles<P, 1>)(strip, row, end);
      }
      const int64_t outputs = std::clamp<int64_t>(w.outputs - panel->column, 0, panel->outputs);
      done += std::min(words * P, (end - row) * w.inputs) * outputs;
    }
    multiply_adds += done;
  });
  return multiply_adds;
}
