// FGNN's steps between its linear layers. Edges are listed, so nothing is padded or masked.
#pragma once
#include <cmath>

#include "vectors.h"

// out[e] = relu(a[from_a[e]] + b[from_b[e]])
inline void edges(const Rows& a, const int32_t* from_a, const Rows& b, const int32_t* from_b, const Rows& out) {
  const int64_t stride = out.stride, count = out.count;
  const float *left = a[0], *right = b[0];
  float* result = out[0];
  for (int64_t e = 0; e < count; e++) {
    const float *x = left + from_a[e] * stride, *y = right + from_b[e] * stride;
    for (int64_t c = 0; c < stride; c += LANES) store(result + e * stride + c, relu(load(x + c) + load(y + c)));
  }
}

// Row r is the maximum or the sum of x's rows from starts[r] up to starts[r + 1], or 0; scaled, plus the addends.
template <bool MAXIMUM>
void reduce(const Rows& x, const int32_t* starts, float scale, Addend first, Addend second, const Rows& out) {
  const int64_t stride = out.stride, count = out.count;
  const float* rows = x[0];
  float* result = out[0];
  for (int64_t r = 0; r < count; r++) {
    const float *begin = rows + starts[r] * stride, *end = rows + starts[r + 1] * stride;
    for (int64_t c = 0; c < stride; c += LANES) {
      Floats y = begin < end ? load(begin + c) : Floats{};
      for (const float* row = begin + stride; row < end; row += stride)
        y = MAXIMUM ? larger(y, load(row + c)) : y + load(row + c);
      y *= scale;
      if (first.data) y += load(first[r] + c);
      if (second.data) y += load(second[r] + c);
      store(result + r * stride + c, y);
    }
  }
}

// `columns` has three padded rows: the bias, the gain, and 1 for each real column.
inline void layer_norm(const Rows& x, int64_t width, const float* columns, float epsilon, const Rows& out) {
  // In passes over several rows, so that their chains of dependent instructions overlap.
  constexpr int64_t GROUP = 16;
  const int64_t stride = out.stride, count = out.count;
  const float share = 1.f / width;
  for (int64_t first = 0; first < count; first += GROUP) {
    const int64_t rows = std::min(GROUP, count - first);
    const float* in = x[first];
    float *result = out[first], mean[GROUP], scale[GROUP] = {};
    for (int64_t r = 0; r < rows; r++) {
      Floats sum = {};
      for (int64_t c = 0; c < stride; c += LANES) sum += load(in + r * stride + c);
      mean[r] = sum_of(sum)[0] * share;
    }
    for (int64_t r = 0; r < rows; r++) {
      Floats squares = {};
      for (int64_t c = 0; c < stride; c += LANES) {
        Floats centred = (load(in + r * stride + c) - mean[r]) * load(columns + 2 * stride + c);
        squares += centred * centred;
      }
      scale[r] = sum_of(squares)[0];
    }
    for (float& each : scale) each = 1 / std::sqrt(each * share + epsilon);
    for (int64_t r = 0; r < rows; r++)
      for (int64_t c = 0; c < stride; c += LANES) {
        Floats standard = (load(in + r * stride + c) - mean[r]) * scale[r];
        store(result + r * stride + c, standard * load(columns + stride + c) + load(columns + c));
      }
  }
}
