// Operators on each row by itself. Each makes the rows from `first` up to `end`.
#pragma once
#include "vectors.h"

// Output channel c is x's channel columns[c], or without `columns` its channel start + c.
inline void pick(Source x, const int32_t* columns, int64_t start, const Rows& out, int64_t first, int64_t end) {
  for (int64_t r = first; r < end; r++) {
    const float* __restrict row = x[r];
    float* __restrict result = out[r];
    if (!columns && out.width == 1) {  // Masks have one channel. A call of memmove would take longer.
      store(result, std::array<float, LINE>{row[start]});
      continue;
    }
    if (!columns) std::copy_n(row + start, out.width, result);
    for (int64_t c = 0; columns && c < out.width; c++) result[c] = row[columns[c]];
    std::fill(result + out.width, result + out.stride, 0.f);
  }
}

inline void join(Source a, Source b, const Rows& out, int64_t first, int64_t end) {
  for (int64_t r = first; r < end; r++)
    std::fill(std::copy_n(b[r], b.width, std::copy_n(a[r], a.width, out[r])), out[r + 1], 0.f);
}

// x's rows lie `stride` apart, and are `width` wide.
inline void reshape(const float* x, int64_t width, int64_t stride, const Rows& out, int64_t first, int64_t end) {
  int64_t column = first * out.width % width;
  x += first * out.width / width * stride;
  for (int64_t r = first; r < end; r++) {
    store(out[r + 1] - LINE, std::array<float, LINE>{});
    for (int64_t done = 0, run; done < out.width; done += run) {
      run = std::min(out.width - done, width - column);
      if (run == 1) out[r][done] = x[column];
      else std::copy_n(x + column, run, out[r] + done);
      if ((column += run) == width) column = 0, x += stride;
    }
  }
}

// `columns` has three padded rows: the bias, the gain, and 1 for each real column.
inline void layer_norm(const Rows& x, const float* columns, float epsilon, bool activate, const Rows& out,
                       int64_t first, int64_t end) {
  // In passes over several rows, so that their chains of dependent instructions overlap.
  constexpr int64_t GROUP = 16;
  const int64_t stride = out.stride;
  const float share = 1.f / x.width;
  const Floats least = all(activate ? 0 : -INFINITY);
  for (; first < end; first += GROUP) {
    const int64_t rows = std::min(GROUP, end - first);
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
        store(result + r * stride + c, at_least(standard * load(columns + stride + c) + load(columns + c), least));
      }
  }
}
