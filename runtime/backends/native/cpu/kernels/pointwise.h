// The operator Pointwise.
#pragma once
#include "vectors.h"

// As in runtime/program/functions.py.
enum Function {
  ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, GREATER, EQUAL, LEAKY_RELU, WHERE,
  RELU, ABS, SQRT, EXP, LOG, LOG1P, TANH, SIGMOID, GELU, ERF, SILU, FLOOR, SIN, COS,
  FUNCTIONS,
};

inline Floats polynomial(Floats x, std::initializer_list<float> highest_first) {
  Floats y = {};
  for (float c : highest_first) y = y * x + c;
  return y;
}

// exp(x), for any x. Below float32's normal range it gives 0.
inline Floats any_exp(Floats x) {
  const Floats inner = at_least(at_most(x, 87), -87), y = exp(inner) * exp(at_least(at_most(x - inner, 87), -87));
  return x != x ? x : y;
}

// x = 2^n m, with m near 1; and log m = 2 atanh((m - 1) / (m + 1)).
inline Floats any_log(Floats x) {
  const Ints tiny = x < 0x1p-126f, bits = Ints(tiny ? x * 0x1p24f : x), n = (bits - 0x3f3504f3) >> 23;
  const Floats m = Floats(Words(bits) - (Words(n) << 23)), s = (m - 1) / (m + 1);
  const Floats y = __builtin_convertvector(n + (tiny & -24), Floats) * 0.693147181f +
                   s * polynomial(s * s, {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
  return x == 0 ? all(-INFINITY) : x < 0 ? all(NAN) : x < INFINITY ? y : x;
}

// The normal distribution's tail beyond |x|, by Abramowitz and Stegun's 7.1.26.
inline Floats normal_tail(Floats x) {
  const Floats t = 1 / (1 + 0.231641888f * magnitude(x)), height = exp(at_least(-0.5f * x * x, -87));
  return height * polynomial(t, {0.530702714f, -0.726576013f, 0.710706871f, -0.142248368f, 0.127414796f, 0});
}

template <int F>
inline Floats function(Floats a, Floats b, Floats c) {
  if constexpr (F == ADD) return a + b;
  if constexpr (F == SUBTRACT) return a - b;
  if constexpr (F == MULTIPLY) return a * b;
  if constexpr (F == DIVIDE) return a / b;
  if constexpr (F == MAXIMUM) return larger(a, b);
  if constexpr (F == MINIMUM) return -larger(-a, -b);
  if constexpr (F == GREATER) return a > b ? all(1) : all(0);
  if constexpr (F == EQUAL) return a == b ? all(1) : all(0);
  if constexpr (F == LEAKY_RELU) return a > 0 ? a : a * b;
  if constexpr (F == WHERE) return a != 0 ? b : c;
  if constexpr (F == RELU) return relu(a);
  if constexpr (F == ABS) return magnitude(a);
  if constexpr (F == SQRT || F == FLOOR || F == SIN || F == COS) {
    for (int lane = 0; lane < LANES; lane++) {
      const float x = a[lane];
      a[lane] = F == SQRT ? std::sqrt(x) : F == FLOOR ? std::floor(x) : F == SIN ? std::sin(x) : std::cos(x);
    }
    return a;
  }
  if constexpr (F == EXP) return any_exp(a);
  if constexpr (F == LOG) return any_log(a);
  if constexpr (F == LOG1P) {  // With a term for what the sum has rounded away.
    const Floats sum = 1 + a;
    return any_log(sum) + (magnitude(a) < 0.5f ? (a - (sum - 1)) / sum : all(0));
  }
  if constexpr (F == TANH) {
    const Floats series = a * polynomial(a * a, {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f});
    return magnitude(a) < 0.25f ? series : 1 - 2 / (any_exp(2 * a) + 1);
  }
  if constexpr (F == SIGMOID) return 1 / (1 + any_exp(-a));
  if constexpr (F == SILU) return a / (1 + any_exp(-a));
  if constexpr (F == GELU) return a * (a < 0 ? normal_tail(a) : 1 - normal_tail(a));
  if constexpr (F == ERF) {
    const Floats series = a * 1.128379167f * polynomial(a * a, {-1.f / 42, 1.f / 10, -1.f / 3, 1.f});
    return magnitude(a) < 0.25f ? series : (1 - 2 * normal_tail(a * 1.414213562f)) * (a < 0 ? all(-1) : all(1));
  }
}

template <int F>
void pointwise_rows(Source a, Source b, Source c, bool activate, const Rows& out, int64_t row, int64_t end) {
  const Floats least = all(activate ? 0 : -INFINITY);
  const int64_t stride = out.stride, width = out.width, whole = width / LANES * LANES;
  for (float* result = out[row]; row < end; row++, result += stride) {
    const float *x = a[row], *y = F <= WHERE ? b[row] : x, *z = F == WHERE ? c[row] : x;
    const auto at = [&](int64_t k) __attribute__((always_inline)) {
      const Floats second = (F <= WHERE ? b : a).vector(y, k), third = (F == WHERE ? c : a).vector(z, k);
      return at_least(function<F>(a.vector(x, k), second, third), least);
    };
    int64_t k = 0;
    for (; k < whole; k += LANES) store(result + k, at(k));
    for (; k < stride; k += LANES) store(result + k, first_lanes(at(k), width - k));
  }
}

template <int... F>
auto pointwise_kernel(int64_t which, std::integer_sequence<int, F...>) {
  static constexpr std::array kernels{pointwise_rows<F>...};
  return kernels[which];
}
