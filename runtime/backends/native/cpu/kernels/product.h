// The operator Product, with the channels along the vector, so that nothing is transposed.
#pragma once
#include "team.h"
#include "vectors.h"

struct Product {
  Source a, b;
  Table pairs;  // Those that are wanted, as i n + j. Without it, all.
  int64_t n;
  float scale;
  const Rows& out;

  int32_t pair(int64_t row) const { return pairs.data ? pairs[row] : row; }
};

// V vectors of channels from `at` on, which are first copied close together.
template <int V>
void product_of(const Product& p, const int32_t* of_a, const int32_t* of_b, int64_t rows_a, int64_t rows_b, int64_t at, Watch* watch) {
  constexpr int GROUP = V > 2 ? 2 : 4;  // Pairs in one row i share its loads.
  using Channels = Floats[V];
  const int64_t n = p.n, count = p.out.count;
  Scratch<Buffer<float>> copies;
  Channels *left = reinterpret_cast<Channels*>(copies->reserve((rows_a + rows_b) * V * LANES)), *right = left + rows_a;
  for (int64_t row = 0; row < rows_a; row++) std::memcpy(left[row], p.a.data + row * p.a.stride + at, sizeof(Channels));
  for (int64_t row = 0; row < rows_b; row++) std::memcpy(right[row], p.b.data + row * p.b.stride + at, sizeof(Channels));
  for (int64_t row = 0, rows; row < count; row += rows) {
    if (watch) watch->check();
    const int64_t i = p.pair(row) / int32_t(n);
    for (rows = 1; rows < GROUP && row + rows < count && uint64_t(p.pair(row + rows) - i * n) < uint64_t(n);) rows++;
    int64_t j[GROUP];
    for (int g = 0; g < GROUP; g++) j[g] = p.pair(row + (g < rows ? g : 0)) - i * n;
    Floats sums[GROUP][V] = {};
    for (const int32_t *own = of_a + i * n, *end = own + n, *other = of_b; own < end; own++, other += n)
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
        if (g < rows) store(p.out[row + g] + at + v * LANES, sums[g][v] * p.scale);
  }
}

inline void product(const Product& p, int64_t rows_a, int64_t rows_b, Workers workers) {
  constexpr int WIDE = std::max(2 * LANES, LINE);
  Watch* watch = p.n > 256 ? workers.watch : nullptr;  // Then one task may take seconds.
  std::vector<int32_t> every(p.n * p.n);
  std::iota(every.begin(), every.end(), 0);
  workers.for_each(ceil_div(p.out.stride, WIDE), 2. * p.out.count * p.out.stride * (p.n + 8), [&](int64_t task) {
    const auto kernel = (task + 1) * WIDE <= p.out.stride ? product_of<WIDE / LANES> : product_of<LINE / LANES>;
    kernel(p, p.a.index ? p.a.index : every.data(), p.b.index ? p.b.index : every.data(), rows_a, rows_b, task * WIDE, watch);
  });
}
