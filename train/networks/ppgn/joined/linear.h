// A linear layer with its bias and ReLU, and its gradients. PyTorch's own is half as fast on layers so narrow.
#pragma once

// Both widths are multiples of 16.
template <int LANES>
struct Linear {
  int64_t rows, inputs, outputs;
  bool relu;

  // The weights are (inputs, outputs), and a last row holds the bias.
  void forward(const float* x, const float* weights, float* y) const {
    const float least = relu ? 0 : -INFINITY;
    multiply({x, inputs, 1, weights, inputs, outputs, weights + inputs * outputs, 0, least, y}, rows);
  }

  // The weights are (outputs, inputs). So is their gradient, which the bias's follows.
  void backward(const float* x, const float* weights, const float* y, const float* dy, float* dx, float* dw) const {
    std::vector<float> room((AT_A_TIME * outputs) + inputs);
    float *const active = room.data(), *const zeros = active + AT_A_TIME * outputs, *const db = dw + outputs * inputs;
    std::fill(dw, db + outputs, 0);
    for (int64_t first = 0; first < rows; first += AT_A_TIME) {
      const int64_t count = std::min(AT_A_TIME, rows - first);
      for (int64_t row = 0, at = first * outputs; row < count; row++, at += outputs)
#pragma GCC ivdep
        for (int64_t c = 0; c < outputs; c++) {
          const float slope = dy[at + c], value = y[at + c];
          db[c] += active[row * outputs + c] = relu & (value <= 0) ? 0 : slope;
        }
      multiply({active, outputs, 1, weights, outputs, inputs, zeros, 0, -INFINITY, dx + first * inputs}, count);
      multiply({active, 1, outputs, x + first * inputs, count, inputs, dw, inputs, -INFINITY, dw}, outputs);
    }
  }

 private:
  typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
  static constexpr int64_t AT_A_TIME = 48;  // Rows that stay in the first cache.

  // out[p, q] = max(least, start[p, q] + the sum over s of a[p, s] b[s, q])
  struct Sum {
    const float* a;
    int64_t down, across;
    const float* b;
    int64_t depth, width;
    const float* start;
    int64_t start_stride;
    float least, *out;
  };

  template <int ROWS = 4>
  static void multiply(const Sum sum, int64_t end, int64_t row = 0) {
    for (; row + ROWS <= end; row += ROWS) tiles<ROWS>(sum, row, 0);
    if constexpr (ROWS > 1) multiply<1>(sum, end, row);
  }

  template <int ROWS, int VECTORS = LANES == 16 ? 4 : 2>
  static void tiles(const Sum& sum, int64_t row, int64_t column) {
    for (; column + VECTORS * LANES <= sum.width; column += VECTORS * LANES) {
      const auto each = [&](const auto& act) {
#pragma GCC unroll 16
        for (int t = 0; t < ROWS * VECTORS; t++) act(t, row + t / VECTORS, column + t % VECTORS * LANES);
      };
      Floats own[ROWS * VECTORS];
      each([&](int t, int64_t p, int64_t q) { own[t] = *(const Floats*)(sum.start + p * sum.start_stride + q); });
      for (int64_t s = 0; s < sum.depth; s++)
        each([&](int t, int64_t p, int64_t q) {
          own[t] += sum.a[p * sum.down + s * sum.across] * *(const Floats*)(sum.b + s * sum.width + q);
        });
      const Floats least = sum.least - Floats{};
      each([&](int t, int64_t p, int64_t q) {
        *(Floats*)(sum.out + p * sum.width + q) = own[t] < least ? least : own[t];
      });
    }
    if constexpr (VECTORS > 1) tiles<ROWS, VECTORS - 1>(sum, row, column);
  }
};
