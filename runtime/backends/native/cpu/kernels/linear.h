// A linear layer, with its bias, two addends and a ReLU applied while the result is in registers.
//
// Every precision has one layout: a 32-bit word holds one fp32, two bf16 or four int8 values of consecutive
// inputs. Weights lie in panels of PANEL outputs, as (panels, words, PANEL). Results are always fp32.
#pragma once
#include "team.h"
#include "vectors.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

enum Precision { FP32 = 1, BF16 = 2, INT8 = 4 };  // The values in a word.
constexpr int PANEL = 2 * LANES;

struct Linear {
  const uint32_t* weights;
  const float* columns;  // Three padded rows: the bias; and for int8 each output's scale, and its weights' sum.
  int64_t inputs;
  Addend first, second;
  bool relu;
};

// The input rows as words. An int8 row has a range of its own: a value is low + step * byte.
struct Operand {
  struct Range {
    float low, step;
  };
  Buffer<uint32_t> words;
  Buffer<Range> ranges;
  const char* data;
  int64_t stride;  // In bytes.
};

template <Precision P>
inline auto multiply_add(std::conditional_t<P == INT8, Ints, Floats> sum, const char* input, Words weights) {
  if constexpr (P == FP32) {
    return sum + load<float>(input) * (Floats)weights;
  } else if constexpr (P == BF16) {
    Words x = load<uint32_t>(input) + Words{};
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

// R rows by V vectors of the result. Their sums stay in registers over all the inputs.
template <Precision P, int R, int V>
inline void tile(const Linear& layer, const Operand& x, const Rows& out, int64_t row, int64_t column) {
  const int64_t words = ceil_div(layer.inputs, P), stride = x.stride;
  const uint32_t* weights = layer.weights + column * words;
  const char* input = x.data + row * stride;
  std::conditional_t<P == INT8, Ints, Floats> sums[R][V] = {};
  for (const uint32_t* end = weights + words * PANEL; weights < end; weights += PANEL, input += 4)
#pragma GCC unroll 8
    for (int r = 0; r < R; r++)
#pragma GCC unroll 2
      for (int v = 0; v < V; v++)
        sums[r][v] = multiply_add<P>(sums[r][v], input + r * stride, load<Words>(weights + v * LANES));

  // Copies, since a store might change the originals for all that the compiler knows.
  const Addend first = layer.first, second = layer.second;
  const int64_t width = out.stride;
  const bool activate = layer.relu;
  const float* columns = layer.columns + column;
  float* result = out[row] + column;
#pragma GCC unroll 8
  for (int r = 0; r < R; r++)
#pragma GCC unroll 2
    for (int v = 0; v < V; v++) {
      const int at = v * LANES;
      Floats y = load(columns + at);
      if constexpr (P == INT8) {
        auto [low, step] = x.ranges.data()[row + r];
        Floats sum = __builtin_convertvector(sums[r][v], Floats);
        y += load(columns + width + at) * (step * sum + low * load(columns + 2 * width + at));
      } else {
        y += sums[r][v];
      }
      if (first.data) y += load(first[row + r] + column + at);
      if (second.data) y += load(second[row + r] + column + at);
      store(result + r * width + at, activate ? relu(y) : y);
    }
}

template <Precision P, int R, int V>
void tiles(const Linear& layer, const Operand& x, const Rows& out, int64_t row, int64_t end, int64_t column) {
  for (; row + R <= end; row += R) tile<P, R, V>(layer, x, out, row, column);
  if constexpr (R > 1)
    if (row < end) tiles<P, R - 1, V>(layer, x, out, row, end, column);
}

inline void round_to_bf16(const float* from, int64_t count, uint32_t* to) {
  using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
  for (int64_t k = 0; k < count; k += LANES) {
    Floats x = load(from + k);
    Words bits = (Words)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store(to + k / 2, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves));
  }
}

inline Operand::Range quantise(const float* __restrict from, int64_t count, uint8_t* __restrict to) {
  Floats lows = {}, highs = {}, broken = {};
  for (int64_t k = 0; k < count; k += LANES) {
    Floats x = load(from + k);
    lows = x < lows ? x : lows, highs = x > highs ? x : highs, broken += x - x;
  }
  float low = 0, high = 0;
  for (int k = 0; k < LANES; k++) low = std::min(low, lows[k]), high = std::max(high, highs[k]);
  const float step = std::max(high / 255 - low / 255, 1e-30f) + sum_of(broken)[0], inverse = 1 / step;
  if (step != step) return std::memset(to, 0, count), Operand::Range{step, step};
  const float zero = 0.5f - low * inverse;
  for (int64_t k = 0; k < count; k++) to[k] = uint8_t(int32_t(from[k] * inverse + zero));
  return {low, step};
}

template <Precision P>
void linear(const Linear& layer, const Rows& in, const Rows& out, Operand& x, Team* team) {
  x.stride = 4 * in.stride / P;
  x.data = reinterpret_cast<const char*>(in[0]);
  if constexpr (P != FP32) {
    uint32_t* words = x.words.reserve(in.count * in.stride / P);
    Operand::Range* ranges = x.ranges.reserve(in.count);
    x.data = reinterpret_cast<const char*>(words);
    for_each(team, ceil_div(in.count, 32), 16. * in.count * in.stride, [&](int64_t task) {
      for (int64_t row = 32 * task; row < std::min(in.count, 32 * task + 32); row++) {
        uint32_t* to = words + row * in.stride / P;
        if constexpr (P == BF16) round_to_bf16(in[row], in.stride, to);
        if constexpr (P == INT8) ranges[row] = quantise(in[row], in.stride, reinterpret_cast<uint8_t*>(to));
      }
    });
  }

  // A block of rows stays in the second-level cache, and a panel of weights in the first.
  constexpr int R = P == FP32 || LANES == 16 ? 6 : 4;  // As many as the registers hold.
  const int64_t blocks = ceil_div(in.count * x.stride, 200'000), block = ceil_div(in.count, blocks * R) * R;
  const int64_t panels = ceil_div(out.stride, PANEL);
  for_each(team, blocks * panels, double(in.count) * layer.inputs * out.stride, [&](int64_t task) {
    const int64_t row = task / panels * block, end = std::min(in.count, row + block), column = task % panels * PANEL;
    if constexpr (PANEL > LINE)
      if (column + PANEL > out.stride) return tiles<P, R, 1>(layer, x, out, row, end, column);
    tiles<P, R, 2>(layer, x, out, row, end, column);
  });
}
