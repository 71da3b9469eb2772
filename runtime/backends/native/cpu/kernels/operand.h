// A block of a linear layer's input rows, as its products read them. Each thread prepares its own.
//
// Every precision has one layout: a 32-bit word holds one fp32, two bf16 or four int8 values of consecutive inputs.
#pragma once
#include "vectors.h"

enum Precision { FP32 = 1, BF16 = 2, INT8 = 4 };  // The values in a word.

inline void round_to_bf16(const float* from, int64_t count, uint32_t* to) {
  for (int64_t k = 0; k < count; k += LANES) {
    Floats x = load(from + k);
#ifdef __AVX512BF16__
    store(to + k / 2, _mm512_cvtneps_pbh((__m512)x));
#else
    using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
    Words bits = (Words)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store(to + k / 2, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves));
#endif
  }
}

// Each int8 row has its own range: a value is low + step * byte.
struct Range {
  float low, step;
};

inline Range range_of(const float* row, int64_t count) {
  Floats lows = {}, highs = {}, broken = {};
  for (int64_t k = 0; k < count; k += LANES) {
    Floats x = load(row + k);
    lows = x < lows ? x : lows, highs = x > highs ? x : highs, broken += x * 0;
  }
  const float low = across(lows, [](Floats a, Floats b) { return a < b ? a : b; })[0];
  const float high = across(highs, [](Floats a, Floats b) { return a > b ? a : b; })[0];
  return {low, std::max(high / 255 - low / 255, 1e-30f) + sum_of(broken)[0]};
}

inline void quantise(const float* __restrict from, int64_t count, Range range, uint8_t* __restrict to) {
  if (range.step != range.step) return void(std::memset(to, 0, count));
  const float inverse = 1 / range.step, zero = 0.5f - range.low * inverse;
#if LANES == 16
  for (int64_t k = 0; k < count; k += LANES)
    store(to + k,
          _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i) __builtin_convertvector(load(from + k) * inverse + zero, Ints)));
#else
  for (int64_t k = 0; k < count; k++) to[k] = uint8_t(int32_t(from[k] * inverse + zero));
#endif
}

// Appends the number of each lane that is not 0, counted from `first`. It may write a whole vector.
inline int32_t* append_live(Words any, int32_t first, int32_t* list) {
#if LANES == 16
  const __mmask16 live = _mm512_test_epi32_mask((__m512i)any, (__m512i)any);
  store(list, _mm512_maskz_compress_epi32(
                  live, (__m512i)(Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first)));
  return list + __builtin_popcount(live);
#else
  for (int lane = 0; lane < LANES; lane++) *list = first + lane, list += any[lane] != 0;
  return list;
#endif
}

class Operand {
 public:
  const uint32_t* words = nullptr;
  int64_t stride = 0;
  const Range* ranges = nullptr;

  // Each converted row is padded with zeros to whole lines, and there is room to read `spare` rows past the last.
  template <Precision P>
  void convert(const Rows& in, int64_t first, int64_t rows, int64_t spare) {
    words = reinterpret_cast<const uint32_t*>(in[first]), stride = ceil_div(in.stride, P * LINE) * LINE;
    if constexpr (P != FP32) {
      uint32_t* to = converted.reserve((rows + spare) * stride);
      Range* own = range_of_row.reserve(rows);
      words = to, ranges = own;
      // In two passes, so that the rows' chains of dependent instructions overlap.
      for (int64_t r = 0; P == INT8 && r < rows; r++) own[r] = range_of(in[first + r], in.stride);
      for (int64_t r = 0; r < rows; r++, to += stride) {
        std::fill_n(to + stride - LINE, LINE, 0);
        if constexpr (P == BF16) round_to_bf16(in[first + r], in.stride, to);
        if constexpr (P == INT8) quantise(in[first + r], in.stride, own[r], reinterpret_cast<uint8_t*>(to));
      }
    }
  }

  // After a ReLU, a third of the inputs are 0 in all the rows of a tile. So each tile gets a list of the others.
  void list_live_words(int64_t rows, int64_t height) {
    const int64_t lines = stride / LINE, tiles = ceil_div(rows, height);
    int32_t *const all = lists.reserve(tiles * stride), *list = all, *start = starts.reserve(tiles * lines + 1);
    for (int64_t row = 0; row < rows; row += height) {
      const uint32_t *top = words + row * stride, *bottom = words + std::min(rows, row + height) * stride;
      for (int64_t k = 0; k < stride; k += LANES) {
        Words any = {};
        for (const uint32_t* each = top; each < bottom; each += stride) any |= load<Words>(each + k);
        if (k % LINE == 0) *start++ = list - all;
        list = append_live(any, k, list);
      }
    }
    *start = list - all;
  }

  // Where the tile's list reaches that line of words.
  const int32_t* live(int64_t tile, int64_t line) const {
    return lists.data() + starts.data()[tile * (stride / LINE) + line];
  }

  size_t bytes() const { return converted.bytes() + range_of_row.bytes() + lists.bytes() + starts.bytes(); }

 private:
  Buffer<uint32_t> converted;
  Buffer<Range> range_of_row;
  Buffer<int32_t> lists, starts;
};
