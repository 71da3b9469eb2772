// One graph's matrix product of each channel, from colour classes to colour classes, and its two gradients.
//
// A matrix here is a table of rows, and an index into it. Only one pair of each output colour is wanted, so the work
// leaves out the matrix's rows and columns that have no such pair. Channels lie along the vector.
#pragma once

template <int LANES>
class Product {
 public:
  // `index` (n, n) has each pair's input row, and `pick` (outputs, 3) starts with a pair of each output row.
  Product(int64_t n, int64_t width, const int32_t* index, int64_t inputs, const int32_t* pick, int64_t outputs)
      : n(n), width(width), inputs(inputs), outputs(outputs), index(index), wanted(n * n, -1) {
    std::vector<bool> in_rows(n), in_columns(n);
    for (int32_t row = 0; row < outputs; row++, pick += 3)
      wanted[pick[0] * n + pick[1]] = row, in_rows[pick[0]] = in_columns[pick[1]] = true;
    for (int64_t node = 0; node < n; node++) {
      k.push_back(node);
      if (in_rows[node]) i.push_back(node);
      if (in_columns[node]) j.push_back(node);
    }
  }

  // y[i, j] is the sum over k of a[i, k] b[k, j].
  void forward(float* a, float* b, float* y) {
    std::fill_n(y, outputs * width, 0);
    add_product({y, wanted.data(), n, 1}, {a, index, n, 1}, {b, index, 1, n}, i, j, k);
  }

  void backward(float* a, float* b, float* dy, float* da, float* db) {
    std::fill_n(da, inputs * width, 0), std::fill_n(db, inputs * width, 0);
    add_product({da, index, n, 1}, {dy, wanted.data(), n, 1}, {b, index, n, 1}, i, k, j);
    add_product({db, index, n, 1}, {a, index, 1, n}, {dy, wanted.data(), 1, n}, k, j, i);
  }

 private:
  typedef float Floats __attribute__((vector_size(4 * LANES)));
  struct alignas(4 * LANES) Entry {
    Floats values;
    Entry() {}  // So that making room writes nothing.
  };
  using Nodes = std::vector<int64_t>;
  static constexpr int ROWS = LANES == 16 ? 4 : 3, COLUMNS = 4;  // Of a tile, whose sums stay in registers.
  static constexpr int64_t CACHED_BYTES = 1 << 18;

  struct Matrix {
    float* table;
    const int32_t* index;  // -1 stands for a row of zeros.
    int64_t down, across;
    int64_t row(int64_t p, int64_t q) const { return index[p * down + q * across]; }
  };

  const int64_t n, width, inputs, outputs;
  const int32_t* const index;
  std::vector<int32_t> wanted;
  Nodes i, j, k;
  std::vector<Entry> left, right;

  // Adds to out[p, q] the sum over s of x[p, s] z[q, s].
  void add_product(Matrix out, Matrix x, Matrix z, const Nodes& p, const Nodes& q, const Nodes& s) {
    for (int64_t c = 0; c < width; c += LANES) {
      if (c + LANES <= width) add_channels(out, x, z, p, q, s, c, std::integral_constant<int64_t, LANES>{});
      else add_channels(out, x, z, p, q, s, c, width - c);
    }
  }

  template <class Count>
  void add_channels(Matrix out, Matrix x, Matrix z, const Nodes& p, const Nodes& q, const Nodes& s, int64_t c,
                    Count count) {
    const int64_t rows = p.size(), columns = q.size(), depth = s.size(), width = this->width;
    const auto gather = [&](std::vector<Entry>& into, Matrix from, const Nodes& lines, int64_t first, int64_t end,
                            int64_t tile) {
      into.resize(std::max<size_t>(into.size(), (end - first + tile) * depth));
      for (int64_t line = first; line < end || (line - first) % tile; line++) {
        Entry* const own = into.data() + (line - first) / tile * tile * depth + (line - first) % tile;
        const int64_t node = lines[std::min(line, end - 1)];
        for (int64_t at = 0; at < depth; at++) {
          Floats values{};
          if (const int64_t row = from.row(node, s[at]); row >= 0)
            std::memcpy(&values, from.table + row * width + c, 4 * count);
          own[at * tile].values = values;
        }
      }
    };
    gather(right, z, q, 0, columns, COLUMNS);
    const int64_t band = ROWS * std::max<int64_t>(2, CACHED_BYTES / (sizeof(Entry) * ROWS * depth));
    for (int64_t first = 0; first < rows; first += band) {
      const int64_t end = std::min(rows, first + band);
      gather(left, x, p, first, end, ROWS);
      for (int64_t column = 0; column < columns; column += COLUMNS)
        for (int64_t row = first; row < end; row += ROWS) {
          const Entry *const u = left.data() + (row - first) * depth, *const v = right.data() + column * depth;
          Floats sums[ROWS * COLUMNS] = {};
          for (int64_t at = 0; at < depth; at++)
#pragma GCC unroll 16
            for (int t = 0; t < ROWS * COLUMNS; t++)
              sums[t] += u[at * ROWS + t / COLUMNS].values * v[at * COLUMNS + t % COLUMNS].values;
#pragma GCC unroll 16
          for (int t = 0; t < ROWS * COLUMNS; t++) {
            if (row + t / COLUMNS >= end || column + t % COLUMNS >= columns) continue;
            if (const int64_t own = out.row(p[row + t / COLUMNS], q[column + t % COLUMNS]); own >= 0) {
              Floats sum{};
              std::memcpy(&sum, out.table + own * width + c, 4 * count), sum += sums[t];
              std::memcpy(out.table + own * width + c, &sum, 4 * count);
            }
          }
        }
    }
  }
};
