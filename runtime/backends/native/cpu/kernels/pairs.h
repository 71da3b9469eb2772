// PPGN on colour classes. A row is a class of node pairs, and no n x n x width tensor is ever formed.
#pragma once
#include <cmath>
#include <vector>

#include "colours.h"
#include "team.h"
#include "vectors.h"

// The product for V vectors of channels from `at` on, which are first copied close together.
template <int V>
void product_of(const Colours& colours, const Rows& a, const Rows& b, float scale, const Rows& out, int64_t at,
                Watch* watch) {
  constexpr int GROUP = V > 2 ? 2 : 4;  // Classes in one row i share its loads.
  using Channels = Floats[V];
  const int64_t n = colours.n, count = out.count;
  const int32_t* index = colours.before.data();
  const Colours::Class* classes = colours.classes.data();
  Scratch<Buffer<float>> copies;
  Channels *left = reinterpret_cast<Channels*>(copies->reserve(2 * a.count * V * LANES)), *right = left + a.count;
  for (int64_t row = 0; row < a.count; row++)
    std::memcpy(left[row], a[row] + at, sizeof(Channels)), std::memcpy(right[row], b[row] + at, sizeof(Channels));
  for (int64_t row = 0, rows; row < count; row += rows) {
    if (watch) watch->check();
    const int64_t i = classes[row].i;
    for (rows = 1; rows < GROUP && row + rows < count && classes[row + rows].i == i;) rows++;
    int64_t j[GROUP];
    for (int g = 0; g < GROUP; g++) j[g] = classes[row + (g < rows ? g : 0)].j;
    Floats sums[GROUP][V] = {};
    for (const int32_t *own = index + i * n, *end = own + n, *other = index; own < end; own++, other += n)
#pragma GCC unroll 4
      for (int g = 0; g < GROUP; g++) {
        const Floats *x = left[*own], *y = in_a_register(right[other[j[g]]]);
#pragma GCC unroll 4
        for (int v = 0; v < V; v++) sums[g][v] += x[v] * y[v];
      }
#pragma GCC unroll 4
    for (int g = 0; g < GROUP; g++)
#pragma GCC unroll 4
      for (int v = 0; v < V; v++)
        if (g < rows) store(out[row + g] + at + v * LANES, sums[g][v] * scale);
  }
}

// Each channel's matrix product, at one pair of each class. A task is two vectors of channels, or a whole line.
inline void product(const Colours& colours, const Rows& a, const Rows& b, float scale, const Rows& out, Crew crew) {
  constexpr int WIDE = std::max(2 * LANES, LINE);
  Watch* watch = colours.n > 256 ? crew.watch : nullptr;  // Then one task may take seconds.
  crew.for_each(ceil_div(out.stride, WIDE), 2. * out.count * out.stride * (colours.n + 8), [&](int64_t task) {
    const auto kernel = (task + 1) * WIDE <= out.stride ? product_of<WIDE / LANES> : product_of<LINE / LANES>;
    kernel(colours, a, b, scale, out, task * WIDE, watch);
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

constexpr int64_t POOLED = 7 * LINE;  // The channels of one task.

// Some channels, pooled over `pairs` pairs. `visit` calls its argument with each row and its number of those.
template <class Visit>
void pool_channels(Reduction how, float scale, double pairs, int64_t count, float* out, const Visit& visit) {
  if (how == MAX) {
    Floats top[POOLED / LANES];
    for (auto& each : top) each = all(pairs ? -INFINITY : 0);
    visit([&](const float* x, int32_t) {
      for (int64_t v = 0; v < count / LANES; v++) top[v] = larger(top[v], load(x + v * LANES));
    });
    std::memcpy(out, top, 4 * count);
    return;
  }
  double sum[POOLED] = {};
  visit([&](const float* x, int32_t size) {
    for (int64_t line = 0; line < count; line += LINE)
      for (int c = 0; c < LINE; c++) sum[line + c] += size * double(x[line + c]);
  });
  const double factor = how == MEAN ? 1 / std::max(pairs, 1.) : scale;
  for (int64_t c = 0; c < count; c++) out[c] = sum[c] * factor;
}

// One row, over the classes on the diagonal or over those off it. If there are none, it is zeros.
inline void pool(const Colours& colours, const Rows& x, bool diagonal, Reduction how, float scale, const Rows& out,
                 Crew crew) {
  const double pairs = diagonal ? colours.n : colours.n * (colours.n - 1);
  crew.for_each(ceil_div(x.stride, POOLED), (diagonal ? 1. : 16.) * x.count * x.stride, [&](int64_t task) {
    const int64_t at = task * POOLED;
    pool_channels(how, scale, pairs, std::min(POOLED, x.stride - at), out[0] + at, [&](const auto& add) {
      for (int64_t row = 0; row < x.count; row++)
        if (const auto [i, j, size] = colours.classes[row]; (i == j) == diagonal) add(x[row] + at, size);
    });
  });
}

// The same for each node i, over the pairs (i, j).
inline void pool_nodes(const Colours& colours, const Rows& x, bool diagonal, Reduction how, float scale,
                       const Rows& out, Crew crew) {
  const int64_t n = colours.n;
  crew.for_each(n, (diagonal ? 1. : 16.) * n * n * x.stride, [&](int64_t i) {
    for (int64_t at = 0; at < x.stride; at += POOLED)
      pool_channels(how, scale, diagonal ? 1 : n - 1, std::min(POOLED, x.stride - at), out[i] + at,
                    [&](const auto& add) {
                      for (int64_t j = 0; j < n; j++)
                        if ((i == j) == diagonal) add(x[colours.index[i * n + j]] + at, 1);
                    });
  });
}

// A row for each pair.
inline void spread(const Colours& colours, const Rows& x, bool transposed, const Rows& out, Crew crew) {
  const int64_t n = colours.n;
  crew.for_each(n, 8. * n * n * x.stride, [&](int64_t i) {
    for (int64_t j = 0; j < n; j++)
      std::copy_n(x[colours.index[transposed ? j * n + i : i * n + j]], x.stride, out[i * n + j]);
  });
}
