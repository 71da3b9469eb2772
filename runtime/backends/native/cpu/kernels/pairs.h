// PPGN on colour classes. A row is a class of node pairs, and no n x n x width tensor is ever formed.
#pragma once
#include <cmath>
#include <vector>

#include "colours.h"
#include "team.h"
#include "vectors.h"

// Each channel's matrix product, at one pair of each class. A task is one cache line of channels.
inline void product(const Colours& colours, const Rows& a, const Rows& b, float scale, const Rows& out, Crew crew) {
  constexpr int V = LINE / LANES, GROUP = V > 2 ? 2 : 4;  // Classes in one row i share its loads.
  const int64_t n = colours.n;
  const int32_t* index = colours.before.data();
  const Colours::Class* classes = colours.classes.data();
  crew.for_each(out.stride / LINE, 2. * out.count * out.stride * (n + 8), [&](int64_t task) {
    Scratch<Buffer<float>> lines;
    float *left = lines->reserve(2 * a.count * LINE), *right = left + a.count * LINE;
    for (int64_t row = 0; row < a.count; row++) {
      std::memcpy(left + row * LINE, a[row] + task * LINE, 4 * LINE);
      std::memcpy(right + row * LINE, b[row] + task * LINE, 4 * LINE);
    }
    for (int64_t row = 0, rows; row < out.count; row += rows) {
      const int64_t i = classes[row].i;
      if (crew.watch && n > 256) crew.watch->check();  // Then one task may take seconds.
      for (rows = 1; rows < GROUP && row + rows < out.count && classes[row + rows].i == i;) rows++;
      int64_t j[GROUP];
      for (int g = 0; g < GROUP; g++) j[g] = classes[row + (g < rows ? g : 0)].j;
      Floats sums[GROUP][V] = {};
      for (int64_t k = 0; k < n; k++) {
        const float* x = left + int64_t{index[i * n + k]} * LINE;
#pragma GCC unroll 4
        for (int g = 0; g < GROUP; g++) {
          const float* y = right + int64_t{index[k * n + j[g]]} * LINE;
#pragma GCC unroll 4
          for (int v = 0; v < V; v++) sums[g][v] += load(x + v * LANES) * load(y + v * LANES);
        }
      }
#pragma GCC unroll 4
      for (int g = 0; g < GROUP; g++)
#pragma GCC unroll 4
        for (int v = 0; v < V; v++)
          if (g < rows) store(out[row + g] + task * LINE + v * LANES, sums[g][v] * scale);
    }
  });
}

// Each channel to mean 0 and variance 1 over all pairs, with the statistics in float64.
inline void standardise(const Colours& colours, const Rows& x, float epsilon, bool activate, const Rows& out,
                        Crew crew) {
  crew.for_each(x.stride / LINE, 32. * x.count * x.stride, [&](int64_t task) {
    const int64_t at = task * LINE;
    const double pairs = double(colours.n) * colours.n;
    double mean[LINE] = {}, scale[LINE] = {};
    for (int64_t row = 0; row < x.count; row++)
      for (int c = 0; c < LINE; c++) mean[c] += colours.classes[row].size * double(x[row][at + c]);
    for (int c = 0; c < LINE; c++) mean[c] /= pairs;
    for (int64_t row = 0; row < x.count; row++)
      for (int c = 0; c < LINE; c++)
        scale[c] += colours.classes[row].size * (x[row][at + c] - mean[c]) * (x[row][at + c] - mean[c]);
    for (int c = 0; c < LINE; c++) scale[c] = 1 / std::sqrt(scale[c] / pairs + epsilon);
    for (int64_t row = 0; row < x.count; row++)
      for (int c = 0; c < LINE; c++) {
        const float y = (x[row][at + c] - mean[c]) * scale[c];
        out[row][at + c] = activate && y < 0 ? 0 : y;
      }
  });
}

enum Reduction { MAX, SUM, MEAN };

// A line of channels, pooled over `pairs` pairs. `visit` calls its argument with each row and its number of those.
template <class Visit>
void pool_line(Reduction how, float scale, double pairs, float* out, const Visit& visit) {
  constexpr int V = LINE / LANES;
  if (how == MAX) {
    Floats top[V];
    for (auto& each : top) each = all(pairs ? -INFINITY : 0);
    visit([&](const float* x, int32_t) {
      for (int v = 0; v < V; v++) top[v] = larger(top[v], load(x + v * LANES));
    });
    std::memcpy(out, top, sizeof top);
    return;
  }
  double sum[LINE] = {};
  visit([&](const float* x, int32_t size) {
    for (int c = 0; c < LINE; c++) sum[c] += size * double(x[c]);
  });
  const double factor = how == MEAN ? 1 / std::max(pairs, 1.) : scale;
  for (int c = 0; c < LINE; c++) out[c] = sum[c] * factor;
}

// One row, over the classes on the diagonal or over those off it. If there are none, it is zeros.
inline void pool(const Colours& colours, const Rows& x, bool diagonal, Reduction how, float scale, const Rows& out,
                 Crew crew) {
  const double pairs = diagonal ? colours.n : colours.n * (colours.n - 1);
  crew.for_each(x.stride / LINE, (diagonal ? 1. : 16.) * x.count * x.stride, [&](int64_t task) {
    pool_line(how, scale, pairs, out[0] + task * LINE, [&](const auto& add) {
      for (int64_t row = 0; row < x.count; row++)
        if (const auto [i, j, size] = colours.classes[row]; (i == j) == diagonal) add(x[row] + task * LINE, size);
    });
  });
}

// The same for each node i, over the pairs (i, j).
inline void pool_nodes(const Colours& colours, const Rows& x, bool diagonal, Reduction how, float scale,
                       const Rows& out, Crew crew) {
  const int64_t n = colours.n;
  crew.for_each(n, (diagonal ? 1. : 16.) * n * n * x.stride, [&](int64_t i) {
    for (int64_t at = 0; at < x.stride; at += LINE)
      pool_line(how, scale, diagonal ? 1 : n - 1, out[i] + at, [&](const auto& add) {
        for (int64_t j = 0; j < n; j++)
          if ((i == j) == diagonal) add(x[colours.index[i * n + j]] + at, 1);
      });
  });
}

// A row for each pair.
inline void spread(const Colours& colours, const Rows& x, bool transposed, const Rows& out, Crew crew) {
  const int64_t n = colours.n;
  crew.for_each(n, 8. * n * n * x.stride, [&](int64_t i) {
    for (int64_t j = 0; j < n; j++) std::copy_n(x[colours.index[transposed ? j * n + i : i * n + j]], x.stride, out[i * n + j]);
  });
}
