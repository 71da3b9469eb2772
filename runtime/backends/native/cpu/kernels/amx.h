// The tiles of tiles.h in bf16 and int8, on Intel's matrix unit (AMX). It reads the same layouts.
#pragma once
#include "tiles.h"

namespace amx {

constexpr int HALF = 16, ROWS = 2 * HALF, VECTORS = 2;  // A register has 16 rows of a line, and four hold the sums.

#if defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
constexpr bool COMPILED = true;

// Linux refuses if it is too old, or if some thread's signal stack is too small for these registers.
inline bool permitted() {
  constexpr int REQUEST = 0x1023, TILE_DATA = 18;
  static const bool granted = syscall(SYS_arch_prctl, REQUEST, TILE_DATA) == 0;
  return granted;
}

// Sets up the tile registers for as long as it lives.
// The instructions are written in assembly, since GCC's intrinsics hide what memory they read.
struct Unit {
  Unit() {
    struct alignas(64) Shapes {
      uint8_t palette[16] = {1};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {HALF, HALF, HALF, HALF, HALF, HALF, HALF, HALF};
    };
    static constexpr Shapes shapes;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~Unit() { asm volatile("tilerelease"); }
};

template <int T>
inline void fetch(const uint32_t* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}

template <int T>
inline void keep(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(int64_t{VECTORS * LANES}), "i"(T) : "memory");
}

template <Precision P, int SUM, int X, int W>
inline void multiply_add() {
  if constexpr (P == BF16) asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUM), "i"(X), "i"(W));
  else asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUM), "i"(X), "i"(W));
}

template <Precision P, int V>
void tiles(const Strip& strip, int64_t row, int64_t end) {
  const Result result = strip.result;
  const int64_t stride = strip.x.stride, offset = strip.offset;
  const Range* ranges = strip.x.ranges;
  Ahead ahead = strip.ahead;
  alignas(64) Sums<P> sums[ROWS][VECTORS];
  for (; row < end; row += ROWS) {
    const int64_t rows = std::min<int64_t>(ROWS, end - row);
    const uint32_t *input = strip.x.words + row * stride, *weights = strip.weights;
    asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
    for (int64_t k = strip.first; k < strip.end; k += LINE, weights += LINE * V * LANES) {
      fetch<4>(input + k, stride), fetch<6>(weights, V * LANES), multiply_add<P, 0, 4, 6>();
      if (V > 1) fetch<7>(weights + LANES, V * LANES), multiply_add<P, 1, 4, 7>();
      if (rows > HALF) fetch<5>(input + HALF * stride + k, stride), multiply_add<P, 2, 5, 6>();
      if (rows > HALF && V > 1) multiply_add<P, 3, 5, 7>();
      for (int line = 0; line < 8 && ahead.next < ahead.end; line++, ahead.next += LINE)
        __builtin_prefetch(ahead.next, 0, 2);
    }
    keep<0>(sums[0]);
    if (V > 1) keep<1>(sums[0] + 1);
    if (rows > HALF) keep<2>(sums[HALF]);
    if (rows > HALF && V > 1) keep<3>(sums[HALF] + 1);
    for (int64_t r = 0; r < rows; r++) {
      Sums<P> own[1][V];
      std::copy_n(sums[r], V, own[0]);
      result.finish<P>(offset + row + r, own, P == INT8 ? ranges + row + r : nullptr);
    }
  }
  strip.ahead = ahead;
}
#else
constexpr bool COMPILED = false;
inline bool permitted() { return false; }
struct Unit {};
template <Precision P, int V>
void tiles(const Strip&, int64_t, int64_t) {}
#endif

}  // namespace amx
