// The operator Product, with the channels along the vector, so that nothing is transposed.
//
// The sums of a tile of pairs, some rows i by some columns j, stay in registers. Where only some pairs are wanted, the
// tiles pass over the rows and columns that have none.
#pragma once
#include "team.h"
#include "vectors.h"

// Its lists are kept from call to call, to reuse their memory.
class Product {
 public:
  // `pairs` lists the wanted pairs, each as i * n + j. If it is absent, all pairs are wanted.
  void plan(Source left, Source right, Table pairs, int64_t nodes, float factor, const Rows& result) {
    a = left, b = right, n = nodes, scale = factor, out = &result;
    list_places(a, false, in_a), list_places(b, true, in_b);
    row_of.assign(n * n, -1), active.clear(), tiles.clear(), repeats.clear();
    for (int64_t row = 0; row < result.count; row++) {
      int32_t& first = row_of[pairs.data ? pairs[row] : row];
      if (first < 0) first = row;
      else repeats.push_back({first, int32_t(row)});
    }
    for (int64_t i = 0; i < n; i++)
      if (*std::max_element(row_of.data() + i * n, row_of.data() + (i + 1) * n) >= 0) active.push_back(i);
    in_even_parts(active, ROWS, [&](const int32_t* i, int rows) { add_tiles(i, rows); });
  }

  size_t bytes() const { return 20 * row_of.capacity() + sizeof(Tile) * tiles.capacity() + 8 * repeats.capacity(); }

  void run(Workers workers) const {
    const Rows& out = *this->out;
    Watch* watch = n > 256 ? workers.watch : nullptr;  // Then one task may take seconds.
    workers.for_each(out.stride / LINE, 2. * out.count * out.stride * (n + 8), [&](int64_t line) {
      const int64_t next = (line + 1) * LINE, rows = next < out.stride ? std::max(a.stored, b.stored) : 0;
      int64_t each = ceil_div(rows, std::max<size_t>(1, tiles.size())), fetched = 0;
      for (const Tile& tile : tiles) {
        if (watch) watch->check();
        fetch(a, fetched, each, next), fetch(b, fetched, each, next), fetched += each;
        for (int64_t at = line * LINE; at < next; at += LANES) tile.kernel(*this, tile, at);
      }
    });
    for (const auto& [first, row] : repeats) std::copy_n(out[first], out.stride, out[row]);
  }

 private:
  static constexpr int ROWS = LANES == 16 ? 4 : 3, COLUMNS = LANES == 16 ? 6 : 4;

  struct Tile {
    void (*kernel)(const Product&, const Tile&, int64_t);
    int32_t i[ROWS], j[COLUMNS], row[ROWS][COLUMNS];  // The result's row for each pair, or -1.
  };

  Source a{nullptr, nullptr}, b = a;
  std::vector<int64_t> in_a, in_b;  // Where each pair's row starts; b's are listed by column.
  int64_t n = 0;
  float scale = 1;
  const Rows* out = nullptr;
  std::vector<Tile> tiles;
  std::vector<std::pair<int32_t, int32_t>> repeats;
  std::vector<int32_t> row_of, active, wanted;

  void list_places(Source x, bool by_column, std::vector<int64_t>& places) const {
    places.resize(n * n);
    for (int64_t i = 0; i < n; i++)
      for (int64_t j = 0; j < n; j++) places[by_column ? j * n + i : i * n + j] = x[i * n + j] - x.data;
  }

  // Rows lie far apart, where the CPU does not foresee them. So each tile fetches its share of the next line.
  static void fetch(Source x, int64_t first, int64_t count, int64_t at) {
    for (int64_t row = first; row < std::min(x.stored, first + count); row++)
      __builtin_prefetch(x.data + row * x.stride + at, 0, 2);
  }

  template <class Take>
  static void in_even_parts(const std::vector<int32_t>& all, int most, const Take& take) {
    for (int64_t done = 0, size, left = ceil_div(all.size(), most); left; done += size, left--)
      take(all.data() + done, size = ceil_div(all.size() - done, left));
  }

  void add_tiles(const int32_t* i, int rows) {
    wanted.clear();
    for (int64_t j = 0; j < n; j++)
      if (std::any_of(i, i + rows, [&](int64_t i) { return row_of[i * n + j] >= 0; })) wanted.push_back(j);
    in_even_parts(wanted, COLUMNS, [&](const int32_t* j, int columns) {
      Tile& tile = tiles.emplace_back();
      tile.kernel = kernel_for((rows - 1) * COLUMNS + columns - 1, std::make_integer_sequence<int, ROWS * COLUMNS>{});
      std::copy_n(i, rows, tile.i), std::copy_n(j, columns, tile.j);
      for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++) tile.row[r][c] = row_of[i[r] * n + j[c]];
    });
  }

  template <int... K>
  static auto kernel_for(int shape, std::integer_sequence<int, K...>) -> decltype(Tile::kernel) {
    static constexpr decltype(Tile::kernel) KERNELS[] = {multiply<K / COLUMNS + 1, K % COLUMNS + 1>...};
    return KERNELS[shape];
  }

  // One vector of channels, from `at` on.
  template <int R, int C>
  static void multiply(const Product& p, const Tile& tile, int64_t at) {
    const int64_t *left[R], *right[C];  // At their ends, so that the loop needs no register for its limit.
    for (int r = 0; r < R; r++) left[r] = in_a_register(p.in_a.data() + (tile.i[r] + 1) * p.n);
    for (int c = 0; c < C; c++) right[c] = in_a_register(p.in_b.data() + (tile.j[c] + 1) * p.n);
    const float *a = in_a_register(p.a.data + at), *b = in_a_register(p.b.data + at);
    Floats sums[R][C] = {};
    for (int64_t k = -p.n; k; k = in_a_register(k + 1)) {
      Floats x[R];
#pragma GCC unroll 4
      for (int r = 0; r < R; r++) x[r] = load(a + left[r][k]);
#pragma GCC unroll 6
      for (int c = 0; c < C; c++) {
        const Floats y = load(b + right[c][k]);
#pragma GCC unroll 4
        for (int r = 0; r < R; r++) sums[r][c] += x[r] * y;
      }
    }
    float* const result = in_a_register(p.out->data + at);
    const int64_t stride = p.out->stride;
    const Floats scale = all(p.scale);
#pragma GCC unroll 4
    for (int r = 0; r < R; r++)
#pragma GCC unroll 6
      for (int c = 0; c < C; c++)
        if (tile.row[r][c] >= 0) store(result + tile.row[r][c] * stride, sums[r][c] * scale);
  }
};
