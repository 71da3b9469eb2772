// A linear layer's weights as the kernels read them: in panels of outputs, each as (words of input, outputs).
#pragma once
#include "amx.h"

constexpr int widest_panel(int64_t precision) {
  return LANES * (amx::COMPILED && precision != FP32 ? amx::VECTORS : TILE_VECTORS);
}

// Some outputs, and the words of input outside which their weights are all 0.
struct Panel {
  int64_t column, outputs;
  int64_t first, end;  // `first` is the start of a line.
  int64_t start;       // Where its weights start. They end where the next panel's start.
};

// A layer, or a stack of them.
class Weights {
 public:
  int64_t inputs, outputs, layers, precision;
  std::vector<Panel> panels;  // An extra last panel marks the size of a layer.
  uint32_t* words = nullptr;
  Buffer<float> columns;  // For each layer: see `Result`.

  explicit Weights(const Node& layer)
      : inputs(layer["inputs"].whole(1)),
        outputs(layer["outputs"].whole(1)),
        precision(layer["precision"].whole(1, 4)) {
    const Span<float> weight = layer["weight"].array<float>(), bias = layer["bias"].array<float>();
    layers = bias.size / outputs;
    sound(precision != 3 && layers && bias.size == layers * outputs && weight.size == bias.size * inputs, "layers");
    cut(weight.data);
  }

  // Writes the weights to `room`, which must hold `layers * size()` zeros.
  void lay_out(const Node& layer, uint32_t* room) {
    const Span<float> weight = layer["weight"].array<float>(), bias = layer["bias"].array<float>();
    words = room, columns.zeros(3 * layers * in_lines(outputs));
    std::vector<uint32_t> rows(widest_panel(FP32) * in_lines(inputs));
    for (int64_t k = 0; k < layers; k++)
      for (const Panel* panel = panels.data(); panel->outputs; panel++)
        fill(k, *panel, weight.data, bias.data, rows.data());
  }

  int64_t size() const { return panels.back().start; }

 private:
  static constexpr float INT8_LIMIT = 63;  // 7 bits: without VNNI, a sum of two full 8-bit products saturates.

  struct Lines {
    int64_t first = INT32_MAX, end = 0;

    void add(Lines more) { first = std::min(first, more.first), end = std::max(end, more.end); }
  };

  // The cheapest cut of the vectors of outputs into panels. So a block-diagonal matrix costs only its blocks.
  void cut(const float* weight) {
    const int64_t vectors = in_lines(outputs) / LANES, line = LINE * precision;
    std::vector<Lines> used(vectors);
    for (int64_t row = 0; row < layers * outputs; row++) {
      const float* own = weight + row * inputs;
      int64_t first = 0, end = inputs;
      while (first < end && own[first] == 0) first++;
      while (first < end && own[end - 1] == 0) end--;
      if (first < end) used[row % outputs / LANES].add({first / line, ceil_div(end, line)});
    }
    struct Choice {
      double cost;
      int64_t left;
      Lines lines;
    };
    // For the vectors before each: the last panel of their best cut.
    std::vector<Choice> best(vectors + 1, {INFINITY});
    best[0].cost = 0;
    for (int64_t right = 1; right <= vectors; right++) {
      Lines lines;
      for (int64_t count = 1; count <= std::min<int64_t>(right, widest_panel(precision) / LANES); count++) {
        lines.add(used[right - count]);
        const Lines own{std::min(lines.first, lines.end), lines.end};
        // A narrow panel loads more for its arithmetic.
        const double cost = best[right - count].cost + (own.end - own.first + 0.5) * (count + 0.5 / count);
        if (cost < best[right].cost) best[right] = {cost, right - count, own};
      }
    }
    panels.push_back({});
    for (int64_t right = vectors; right; right = best[right].left) {
      const auto [cost, left, lines] = best[right];
      const int64_t end = std::min(lines.end * LINE, ceil_div(inputs, precision));
      panels.push_back({left * LANES, (right - left) * LANES, lines.first * LINE, end});
    }
    std::reverse(panels.begin(), panels.end());
    for (size_t k = 1; k < panels.size(); k++)
      panels[k].start = panels[k - 1].start + panels[k - 1].outputs * in_lines(panels[k - 1].end - panels[k - 1].first);
  }

  void fill(int64_t layer, const Panel& panel, const float* weight, const float* bias, uint32_t* rows) {
    const int64_t count = std::min(panel.outputs, outputs - panel.column), stride = in_lines(inputs);
    for (int64_t c = 0; c < count; c++) {
      const int64_t row = layer * outputs + panel.column + c;
      float* own = columns.data() + 3 * in_lines(outputs) * layer + panel.column + c;
      convert(weight + row * inputs, bias[row], rows + c * stride, own);
    }
    uint32_t* to = words + layer * size() + panel.start;
    for (int64_t k = panel.first; k < panel.end; k++, to += panel.outputs)
      for (int64_t c = 0; c < count; c++) to[c] = rows[c * stride + k];
  }

  // One output's weights into words, and its entries of the `columns`.
  void convert(const float* weight, float bias, uint32_t* to, float* column) const {
    uint32_t largest = 0;
    for (int64_t k = 0; k < inputs; k++) largest = std::max(largest, load<uint32_t>(weight + k) & 0x7fffffff);
    const float top = load<float>(&largest), scale = std::max(top, 1e-20f) / INT8_LIMIT;
    std::fill_n(to, in_lines(inputs), 0);
    // The kernels skip inputs that are 0, which would hide a weight that is not finite.
    if (!std::isfinite(top)) return void(*column = NAN);
    std::memcpy(to, weight, 4 * inputs);
    if (precision == BF16) round_to_bf16(reinterpret_cast<float*>(to), in_lines(inputs), to);
    int64_t sum = 0;
    for (int64_t k = 0; precision == INT8 && k < ceil_div(inputs, INT8) * INT8; k++)
      sum += reinterpret_cast<int8_t*>(to)[k] = k < inputs ? std::nearbyint(weight[k] / scale) : 0;
    column[0] = bias, column[in_lines(outputs)] = scale, column[2 * in_lines(outputs)] = sum;
  }
};
