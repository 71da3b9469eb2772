// A tile of a linear layer's result, with its bias, two addends and a ReLU applied while it is in registers.
#pragma once
#include "operand.h"

// A tile's sums fill the registers. It has TILE_ROWS rows by TILE_VECTORS vectors.
template <Precision P>
constexpr int TILE_ROWS = P == FP32 || LANES == 16 ? 6 : 4;
constexpr int TILE_VECTORS = LANES == 16 ? 4 : 2;

template <Precision P>
using Sums = std::conditional_t<P == INT8, Ints, Floats>;

// What becomes of the sums of a tile. Its pointers are at the tile's first column.
struct Result {
  float* out;            // At row 0.
  const float* columns;  // Three padded rows: the bias; and for int8 each output's scale, and its weights' sum.
  int64_t stride;
  Source first, second;
  bool activate;

  // Stores R rows from `row` on. `ranges` are their int8 inputs'. Call it on a copy, since a store might change the
  // original for all that the compiler knows.
  template <Precision P, int R, int V>
  __attribute__((always_inline)) void finish(int64_t row, const Sums<P> (&sums)[R][V], const Range* ranges) const {
    Floats y[R][V];
    const auto each = [](const auto& act) __attribute__((always_inline)) {
#pragma GCC unroll 6
      for (int r = 0; r < R; r++)
#pragma GCC unroll 4
        for (int v = 0; v < V; v++) act(r, v, v * LANES);
    };
    each([&](int r, int v, int at) {
      if constexpr (P == INT8) {
        const auto [low, step] = ranges[r];
        const Floats sum = step * __builtin_convertvector(sums[r][v], Floats) + low * load(columns + 2 * stride + at);
        y[r][v] = load(columns + at) + load(columns + stride + at) * sum;
      } else {
        y[r][v] = load(columns + at) + sums[r][v];
      }
    });
    if (first.data) each([&](int r, int v, int at) { y[r][v] += load(first[row + r] + at); });
    if (second.data) each([&](int r, int v, int at) { y[r][v] += load(second[row + r] + at); });
    const Floats least = all(activate ? 0 : -INFINITY);
    each([&](int r, int v, int at) { store(out + (row + r) * stride + at, at_least(y[r][v], least)); });
  }
};

// Weights come from the last-level cache, so those of the next panel are fetched while this one is used.
struct Ahead {
  const uint32_t *next = nullptr, *end = nullptr;
};

template <Precision P>
inline Sums<P> multiply_add(Sums<P> sum, const uint32_t* input, Words weights) {
  if constexpr (P == FP32) {
    return sum + load<float>(input) * (Floats)weights;
  } else if constexpr (P == BF16) {
    Words x = *input + Words{};
#ifdef __AVX512BF16__
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)x, (__m512bh)weights);
#else
    return sum + (Floats)(x << 16) * (Floats)(weights << 16) + (Floats)(x >> 16 << 16) * (Floats)(weights >> 16 << 16);
#endif
  } else {  // Unsigned inputs times signed weights. Those have 7 bits, so a sum of two products fits in 16.
    Words x = load<uint32_t>(input) + Words{};
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)weights);
#elif defined(__AVX512BW__)
    return sum + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)x, (__m512i)weights), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    return sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)x, (__m256i)weights), _mm256_set1_epi16(1));
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(x << shift >> 24) * ((Ints)(weights << shift) >> 24);
    return sum;
#endif
  }
}

// Some rows of an operand, times one panel of weights.
struct Strip {
  const Operand& x;
  int64_t offset;           // The operand's first row, among the result's.
  const uint32_t* weights;  // (words, outputs), from word `first` up to word `end`.
  int64_t first, end;
  bool listed;  // Whether the operand has lists of its live words.
  Result result;
  Ahead& ahead;
};

// R rows by V vectors, from `row` of the operand on. Returns the number of words that it did not skip.
template <Precision P, int R, int V>
int64_t tile(const Strip& strip, int64_t row) {
  const int64_t first = strip.first;
  const uint32_t* input[R];
  for (int r = 0; r < R; r++) input[r] = in_a_register(strip.x.words + (row + r) * strip.x.stride);
  const uintptr_t origin = in_a_register(uintptr_t(strip.weights) - first * sizeof(Words[V]));
  Sums<P> sums[R][V] = {};
  const auto add_word = [&](int64_t k) __attribute__((always_inline)) {
    const auto* weights = reinterpret_cast<const Words*>(in_a_register(origin + k * sizeof(Words[V])));
    Words w[V];
#pragma GCC unroll 4
    for (int v = 0; v < V; v++) w[v] = weights[v];
#pragma GCC unroll 6
    for (int r = 0; r < R; r++)
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) sums[r][v] = multiply_add<P>(sums[r][v], input[r] + k, w[v]);
  };
  int64_t count = strip.end - first;
  if (strip.listed) {
    const int32_t* live = strip.x.live(row / TILE_ROWS<P>, first / LINE);
    const int32_t* const end = strip.x.live(row / TILE_ROWS<P>, ceil_div(strip.end, LINE));
    count = end - live;
    const uint32_t* next = strip.ahead.next;
    for (const int32_t* until = live + std::min<int64_t>(count, (strip.ahead.end - next) / LINE); live < until; next += LINE)
      __builtin_prefetch(next, 0, 2), add_word(*live++);
    strip.ahead.next = next;
    while (live < end) add_word(*live++);
  } else {
    for (int64_t k = first, end = strip.end; k < end; k++) add_word(k);
  }

  Result(strip.result).finish<P>(strip.offset + row, sums, P == INT8 ? strip.x.ranges + row : nullptr);
  return count;
}

// Returns the number of words in all its rows that it did not skip.
template <Precision P, int R = TILE_ROWS<P>, int V = TILE_VECTORS>
int64_t tiles(const Strip& strip, int64_t row, int64_t end, int64_t vectors) {
  if constexpr (V > 1)
    if (vectors < V) return tiles<P, R, V - 1>(strip, row, end, vectors);
  int64_t words = 0;
  for (; row + R <= end; row += R) words += R * tile<P, R, V>(strip, row);
  if constexpr (R > 1)
    if (row < end) words += tiles<P, R - 1, V>(strip, row, end, vectors);
  return words;
}
