// Dot, Softmax and Mix: the three steps of an attention, and any other contraction. Each makes its rows or its groups
// from `first` up to `end`. `groups` come from indices.h.
#pragma once
#include "vectors.h"

// For groups of RUN lanes, or of whole vectors. The vectors of several rows are summed together, which takes fewer
// shuffles than summing each alone.
template <int RUN>
void dot_in_runs(Source a, Source b, const Rows& out, int64_t first, int64_t end) {
  constexpr int EACH = LANES / RUN;  // The sums that one vector gives.
  const int64_t step = std::max<int64_t>(LANES, a.width / out.width), steps = ceil_div(a.width, step);
  Floats products[RUN] = {};
  float* places[RUN];
  int count = 0;
  const auto flush = [&]() __attribute__((always_inline)) {
    float sums[LANES];
    store(sums, sums_of_runs<RUN>(products));
    for (int k = 0; k < count; k++) std::memcpy(places[k], sums + k * EACH, 4 * EACH);
    count = 0;
  };
  for (int64_t r = first; r < end; r++) {
    const float *x = a[r], *y = b[r];
    store(out[r + 1] - LINE, std::array<float, LINE>{});
    for (int64_t s = 0, c = 0; s < steps; s++) {
      Floats sum = {};
      for (const int64_t until = c + step; c < until; c += LANES) sum += load(x + c) * load(y + c);
      products[count] = sum, places[count] = out[r] + s * EACH;
      if (++count == RUN) flush();
    }
  }
  flush();
}

template <int RUN = LANES>
void dot(Source a, Source b, const Rows& out, int64_t first, int64_t end) {
  const int64_t group = a.width / out.width;
  if (RUN == LANES ? group % LANES == 0 : group == RUN) return dot_in_runs<RUN>(a, b, out, first, end);
  if constexpr (RUN > 1) return dot<RUN / 2>(a, b, out, first, end);
  for (int64_t r = first; r < end; r++) {
    std::fill(out[r], out[r + 1], 0.f);
    for (int64_t h = 0; h < out.width; h++)
      out[r][h] = std::inner_product(a[r] + h * group, a[r] + (h + 1) * group, b[r] + h * group, 0.f);
  }
}

inline void softmax(Source x, Table groups, const Rows& out, int64_t first, int64_t end) {
  for (int64_t g = first; g < end; g++) {
    const int32_t *const from = static_cast<const int32_t*>(groups.data) + groups[g], *const to = from + groups[g + 1] -
                                                                                                  groups[g];
    for (int64_t c = 0; c < out.stride; c += LANES) {
      Floats top = all(-INFINITY), total = {};
      for (const int32_t* r = from; r < to; r++) top = larger(top, load(x[*r] + c));
      for (const int32_t* r = from; r < to; r++) {
        const Floats below = load(x[*r] + c) - top, power = below < -87      ? Floats{}
                                                            : below != below ? below
                                                                             : exp(below);
        store(out[*r] + c, power), total += power;
      }
      const Floats share = first_lanes(1 / total, out.width - c);
      for (const int32_t* r = from; r < to; r++) store(out[*r] + c, load(out[*r] + c) * share);
    }
  }
}

// V vectors of channels from `at` on. If a vector has several weights, `which` has each channel's.
template <int V>
void mix_columns(Source a, Source x, Table groups, const int32_t* which, Source addend, int64_t at, const Rows& out,
                 int64_t first, int64_t end) {
  const bool whole = a.width == 1 || x.width / a.width % LANES == 0, each = a.width == x.width;
  const auto sum = [&](const auto& weight) __attribute__((always_inline)) {
    for (int64_t g = first; g < end; g++) {
      Floats y[V] = {};
      for (int64_t k = groups[g], last = groups[g + 1]; k < last; k++) {
        const float *weights = a[groups[k]], *values = x[groups[k]] + at;
        for (int v = 0; v < V; v++) y[v] += weight(weights, at + v * LANES) * load(values + v * LANES);
      }
      for (int64_t v = 0, c = at; v < V; v++, c += LANES)
        store(out[g] + c, first_lanes(addend.data ? y[v] + load(addend[g] + c) : y[v], out.width - c));
    }
  };
  if (whole) sum([&](const float* weights, int64_t c) { return all(weights[which[c]]); });
  else if (each) sum([&](const float* weights, int64_t c) { return load(weights + c); });
  else sum([&](const float* weights, int64_t c) { return gather(weights, which + c); });
}

inline void mix(Source a, Source x, Table groups, const int32_t* which, Source addend, const Rows& out, int64_t first,
                int64_t end) {
  int64_t at = 0;
  for (; at + 4 * LANES <= out.stride; at += 4 * LANES)
    mix_columns<4>(a, x, groups, which, addend, at, out, first, end);
  for (; at < out.stride; at += LANES) mix_columns<1>(a, x, groups, which, addend, at, out, first, end);
}
