// FGNN's steps between its linear layers. Edges are listed, so nothing is padded or masked.
#pragma once
#include "vectors.h"

// Each makes the rows from `first` up to `end`. The steps of the same names say what they are.

inline void edges(const Rows& a, const Rows& b, Table ends, bool activate, const Rows& out, int64_t first,
                  int64_t end) {
  const int64_t stride = out.stride;
  const float *left = a[0], *right = b[0];
  const Floats least = all(activate ? 0 : -INFINITY);
  float* result = out[0];
  for (int64_t e = first; e < end; e++) {
    const float *x = left + ends[2 * e] * stride, *y = right + ends[2 * e + 1] * stride;
    for (int64_t c = 0; c < stride; c += LANES)
      store(result + e * stride + c, at_least(load(x + c) + load(y + c), least));
  }
}

inline void outer(const Rows& shares, const Rows& x, const Rows& out, int64_t first, int64_t end) {
  for (int64_t r = first; r < end; r++) {
    float* __restrict result = out[r];
    const float* __restrict row = x[r];
    for (int64_t k = 0; k < shares.width; k++) {
      const float share = shares[r][k];
      for (int64_t c = 0; c < x.width; c++) *result++ = share * row[c];
    }
    std::fill(result, out[r + 1], 0.f);
  }
}

// V vectors of channels at a time.
template <bool MAXIMUM, int V = 2>
void reduce(const Rows& x, Table groups, float scale, Addend one, Addend other, const Rows& out, int64_t first,
            int64_t end) {
  const int64_t stride = out.stride;
  if constexpr (V > 1)
    if (stride % (V * LANES)) return reduce<MAXIMUM, 1>(x, groups, scale, one, other, out, first, end);
  const float* rows = x[0];
  float* result = out[0];
  for (int64_t r = first; r < end; r++) {
    const int64_t begin = groups[r], last = groups[r + 1];
    for (int64_t c = 0; c < stride; c += V * LANES) {
      Floats y[V] = {};
      for (int v = 0; v < V && begin < last; v++) y[v] = load(rows + groups[begin] * stride + c + v * LANES);
      for (int64_t k = begin + 1; k < last; k++)
        for (int v = 0; v < V; v++) {
          const Floats next = load(rows + groups[k] * stride + c + v * LANES);
          y[v] = MAXIMUM ? larger(y[v], next) : y[v] + next;
        }
      for (int64_t v = 0, at = c; v < V; v++, at += LANES) {
        y[v] *= scale;
        if (one.data) y[v] += load(one[r] + at);
        if (other.data) y[v] += load(other[r] + at);
        store(result + r * stride + at, y[v]);
      }
    }
  }
}

// `columns` has three padded rows: the bias, the gain, and 1 for each real column.
inline void layer_norm(const Rows& x, const float* columns, float epsilon, const Rows& out, int64_t first,
                       int64_t end) {
  // In passes over several rows, so that their chains of dependent instructions overlap.
  constexpr int64_t GROUP = 16;
  const int64_t stride = out.stride;
  const float share = 1.f / x.width;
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
        store(result + r * stride + c, standard * load(columns + stride + c) + load(columns + c));
      }
  }
}
