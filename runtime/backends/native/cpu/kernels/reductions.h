// Scatter, Reduce and Standardise. `groups` come from indices.h; without them, all rows are one group.
#pragma once
#include "team.h"
#include "vectors.h"

// Reduces short groups in float32, and adds up to two addends. Makes rows `first` to `end`, V vectors at a time.
template <bool MAXIMUM, int V = 2>
void scatter(const Rows& x, Table groups, float empty, Source one, Source other, const Rows& out, int64_t first,
             int64_t end) {
  const int64_t stride = out.stride;
  if constexpr (V > 1)
    if (stride % (V * LANES)) return scatter<MAXIMUM, 1>(x, groups, empty, one, other, out, first, end);
  const float* rows = x[0];
  float* result = out[0];
  for (int64_t r = first; r < end; r++) {
    const int64_t begin = groups[r], last = groups[r + 1];
    for (int64_t c = 0; c < stride; c += V * LANES) {
      Floats y[V];
      for (int64_t v = 0, at = c; v < V; v++, at += LANES)
        y[v] = begin < last ? load(rows + groups[begin] * stride + at) : first_lanes(all(empty), out.width - at);
      for (int64_t k = begin + 1; k < last; k++)
        for (int v = 0; v < V; v++) {
          const Floats next = load(rows + groups[k] * stride + c + v * LANES);
          y[v] = MAXIMUM ? larger(y[v], next) : y[v] + next;
        }
      for (int64_t v = 0, at = c; v < V; v++, at += LANES) {
        if (one.data) y[v] += load(one[r] + at);
        if (other.data) y[v] += load(other[r] + at);
        store(result + r * stride + at, y[v]);
      }
    }
  }
}

enum Reduction { MAX, SUM, MEAN };

// Calls add(row, count) for each row of the group that counts in that channel of `counts`. Returns their total.
template <class Add>
double visit(int64_t rows, Table groups, int64_t group, Source counts, int64_t channel, const Add& add) {
  double total = 0;
  for (int64_t k = groups.data ? groups[group] : 0, end = groups.data ? groups[group + 1] : rows; k < end; k++) {
    const int64_t row = groups.data ? groups[k] : k;
    if (const float count = counts.data ? counts[row][channel] : 1; count > 0) add(row, count), total += count;
  }
  return total;
}

// Sums are taken in float64.
inline void reduce(Source x, Table groups, Source counts, Reduction how, const Rows& out, Workers workers) {
  constexpr int64_t WIDE = 7 * LINE;  // The channels of one task.
  const int64_t across = ceil_div(x.width, WIDE);
  std::fill(out[0], out[out.count], 0.f);
  workers.for_each(out.count * across, 16. * x.count * x.width, [&](int64_t task) {
    const int64_t group = task / across, at = task % across * WIDE, count = std::min(WIDE, x.width - at);
    for (int64_t part = 0; part * x.width < out.width; part++) {
      float* result = out[group] + part * x.width + at;
      if (how == MAX) {
        Floats top[WIDE / LANES];
        for (auto& each : top) each = all(-INFINITY);
        const double total = visit(x.count, groups, group, counts, part, [&](int64_t row, float) {
          const float* values = x[row] + at;
          for (int64_t v = 0; v * LANES < count; v++) top[v] = larger(top[v], load(values + v * LANES));
        });
        if (total) std::memcpy(result, top, 4 * count);
        continue;
      }
      double sum[WIDE] = {};
      const double total = visit(x.count, groups, group, counts, part, [&](int64_t row, double times) {
        const float* values = x[row] + at;
        for (int64_t line = 0; line < count; line += LINE)
          for (int c = 0; c < LINE; c++) sum[line + c] += times * values[line + c];
      });
      for (int64_t c = 0; c < count && total; c++) result[c] = how == MEAN ? sum[c] / total : sum[c];
    }
  });
}

// The statistics are taken in float64.
inline void standardise(const Rows& x, Source counts, float epsilon, bool activate, const Rows& out, Workers workers) {
  workers.for_each(x.stride / LINE, 32. * x.count * x.stride, [&](int64_t task) {
    const int64_t at = task * LINE;
    double mean[LINE] = {}, scale[LINE] = {};
    const double total = visit(x.count, {}, 0, counts, 0, [&](int64_t row, double times) {
      for (int c = 0; c < LINE; c++) mean[c] += times * x[row][at + c];
    });
    for (int c = 0; c < LINE && total; c++) mean[c] /= total;
    visit(x.count, {}, 0, counts, 0, [&](int64_t row, double times) {
      for (int c = 0; c < LINE; c++) scale[c] += times * (x[row][at + c] - mean[c]) * (x[row][at + c] - mean[c]);
    });
    for (int c = 0; c < LINE; c++)
      scale[c] = at + c < x.width ? 1 / std::sqrt((total ? scale[c] / total : 0) + epsilon) : 0;
    for (int64_t row = 0; row < x.count; row++)
      for (int c = 0; c < LINE; c++) {
        const float y = (x[row][at + c] - mean[c]) * scale[c];
        out[row][at + c] = activate && y < 0 ? 0 : y;
      }
  });
}
