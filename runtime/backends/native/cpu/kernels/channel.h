// A word's priors: the module Channel of train/tasks/decoding/sum_product.py. The bits lie along the vector.
#pragma once
#include "vectors.h"

namespace decoding {

// As in runtime/tasks/decoding/config.py.
constexpr float SATURATED = 127, CERTAIN = 1000, LARGEST_MESSAGE = 20;
constexpr int WIDEST = 64;

inline Floats ones_where(Ints mask) { return Floats(mask & Ints(all(1))); }

// log(a / b), for normal numbers above 0: the ratio's exponent, and the series of 2 atanh for a rest near 1.
inline Floats log_of_ratio(Floats a, Floats b) {
  const Ints n = Ints(Words(a) - Words(b) + 0x400000) >> 23;
  const Floats near = Floats(Words(b) + (Words(n) << 23)), z = (a - near) / (a + near), square = z * z;
  Floats y = all(2.f / 9);
  for (float c : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) y = y * square + c;
  return y * z + __builtin_convertvector(n, Floats) * 0.693147181f;
}

// out = bias + x times a matrix (inputs, width) that the bias follows. Returns what follows that.
inline const float* dense(const float* weights, const float* x, int64_t inputs, int64_t width, float* out) {
  for (int64_t j = 0; j < width; j += LANES) {
    Floats sum = load(weights + inputs * width + j);
    for (int64_t k = 0; k < inputs; k++) sum += x[k] * load(weights + k * width + j);
    store(out + j, sum);
  }
  return weights + (inputs + 1) * width;
}

// A bit's first layer reads one number, x. So between the points at which its units wake, the next layer is a straight
// line in x. Those lines are worked out beforehand, and a bit costs one row of a table in place of a whole matrix.
class Channel {
 public:
  explicit Channel(const Node& decoder) : width(decoder["width"].whole(LINE, WIDEST)) {
    sound(width % LINE == 0, "width");
    const std::vector<float> given = decoder["channel"].array<float>((3 * width + 10) * width + 1);
    std::copy(given.begin(), given.end(), weights.reserve(given.size()));
    const float *slope = given.data(), *bias = slope + 2 * width, *mix = slope + (2 * width + 9) * width;
    for (int64_t j = 0; j < width; j++)
      if (const float x = -bias[j] / slope[j]; LOWEST < x && x < HIGHEST) knots.push_back(x);
    std::sort(knots.begin(), knots.end());
    float* line = lines.reserve(2 * width * (knots.size() + 1));
    for (size_t piece = 0; piece <= knots.size(); piece++, line += 2 * width) {
      const double middle =
          0.5 * (piece ? knots[piece - 1] : LOWEST) + 0.5 * (piece < knots.size() ? knots[piece] : HIGHEST);
      for (int64_t j = 0; j < width; j++) {
        double rise = 0, height = 0;
        for (int64_t k = 0; k < width; k++) {
          const double weight = mix[k * width + j] * (slope[k] * middle + bias[k] > 0);
          rise += weight * slope[k], height += weight * bias[k];
        }
        line[j] = rise, line[width + j] = height;
      }
    }
  }

  // `prior` and `room` each hold whole vectors.
  void priors(const float* llr, int64_t n, float* prior, float* room) const {
    const int64_t padded = ceil_div(n, LANES) * LANES;
    store(prior + padded - LANES, Floats{}), std::copy_n(llr, n, prior);
    const auto size_at = [&](int64_t i) { return at_most(magnitude(load(prior + i)), SATURATED); };
    const auto total = [&](const auto& term) {
      Floats sum{};
      for (int64_t i = 0; i < padded; i += LANES) sum += term(size_at(i));
      return sum_of(sum)[0];
    };
    Floats tops{};
    for (int64_t i = 0; i < padded; i += LANES) tops = at_least(tops, size_at(i));
    const float top = across(tops, [](Floats a, Floats b) { return at_least(a, b); })[0];
    const float at_top = top ? total([&](Floats size) { return ones_where(size == top); }) : n;
    const float limit = at_top > 1 || top == SATURATED ? top : INFINITY;  // The size of the clipped bits.
    const auto noisy = [&](Floats size) { return ones_where((size > 0) & (size < limit)); };
    const auto fraction = [](Floats size) {
      return size - __builtin_convertvector(__builtin_convertvector(size, Ints), Floats);
    };

    const float count = total(noisy) + 1e-3f;
    const float mean = std::max((total([&](Floats size) { return noisy(size) * size; }) + 1e-3f * top) / count, 1e-20f);
    const float level = std::clamp(std::log(mean), -3.f, 5.f);
    const auto relative = [&](Floats size) { return at_most(size / mean, 100); };
    const auto read = [&](Floats size) { return 2 * log_of_ratio(1 + relative(size), all(1)) - 1.4f; };
    for (int64_t i = 0; i < padded; i += LANES) store(room + i, read(size_at(i)));

    const float *slope = weights.data(), *if_clipped = slope + width, *bias = if_clipped + width;
    float word[WIDEST + 4], hidden[WIDEST];
    for (int64_t j = 0; j < width; j += LANES) {
      Floats sums[LANES] = {};
      for (int64_t i = 0; i < padded; i += LANES) {
        const Floats x = load(room + i), counted = noisy(size_at(i));
        for (int k = 0; k < LANES; k++) sums[k] += counted * relu(slope[j + k] * x + bias[j + k]);
      }
      store(word + j, sums_of_runs(sums) / count + 0.01f);
    }
    for (int64_t j = 0; j < width; j++) word[j] = 4 * std::sqrt(word[j]) - 2;
    word[width] = level - 1.5f, word[width + 1] = total(fraction) == 0;
    word[width + 2] = limit == top ? 4 * at_top / n : 0, word[width + 3] = 8 / std::sqrt(count + 16);
    const float* second = dense(bias + width, word, width + 4, width, hidden);
    for (int64_t j = 0; j < width; j++) hidden[j] = std::max(hidden[j], 0.f);
    const float *mix = dense(second, hidden, width, width, word), *last = mix + width * width;

    float clipped_gain = 0;  // All clipped bits read the same.
    if (limit == top) {
      const float x = read(all(top))[0];
      for (int64_t k = 0; k < width; k++) hidden[k] = std::max(slope[k] * x + if_clipped[k] + bias[k], 0.f);
      Floats sum{};
      for (int64_t j = 0; j < width; j += LANES) {
        Floats y = load(word + j);
        for (int64_t k = 0; k < width; k++) y += hidden[k] * load(mix + k * width + j);
        sum += load(last + j) * relu(y);
      }
      clipped_gain = sum_of(sum)[0];
    }
    for (int64_t i = 0; i < padded; i += LANES) store(room + i, gains(room + i, word, last));
    for (int64_t i = 0; i < padded; i += LANES) {
      const Floats given = load(prior + i), size = size_at(i);
      const Floats gain = level + last[width] + (size == limit ? all(clipped_gain) : load(room + i));
      Floats found = at_most(relative(size) * exp(at_least(at_most(gain, 10), -87)), SATURATED);
      found = magnitude(given) >= FLT_MAX ? all(CERTAIN) : found;
      store(prior + i, given > 0 ? found : -found);
    }
  }

 private:
  static constexpr float LOWEST = -1.5, HIGHEST = 8;  // The range of x.
  const int64_t width;
  Buffer<float> weights;
  std::vector<float> knots;
  Buffer<float> lines;  // For each piece, the slopes of the next layer's inputs, and their heights at 0.

  // The gains of a vector of bits. Here the hidden units lie along the vector.
  Floats gains(const float* x, const float* word, const float* last) const {
    const Floats own = load(x);
    Ints piece{};
    for (const float knot : knots) piece = own > knot ? piece + int32_t(2 * width) : piece;
    int32_t starts[LANES];
    store(starts, piece);
    Floats sums[LANES];
#pragma GCC unroll 16
    for (int k = 0; k < LANES; k++) {
      const float* line = lines.data() + starts[k];
      Floats sum{};
      for (int64_t j = 0; j < width; j += LANES)
        sum += load(last + j) * relu(x[k] * load(line + j) + load(line + width + j) + load(word + j));
      sums[k] = sum;
    }
    return sums_of_runs(sums);
  }
};

}  // namespace decoding
