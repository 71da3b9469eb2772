// The decoder that contains sum-product; train/tasks/decoding/sum_product.py is its original.
// A word's priors are computed with its bits along the vector. Then it takes one lane of the rounds, and leaves that
// to the next word as soon as its checks hold. No lane reads another, so an answer does not depend on its batch.
#pragma once
#include <cfloat>
#include <cmath>

#include "team.h"
#include "vectors.h"

namespace decoding {

// As in runtime/tasks/decoding/config.py.
constexpr float SATURATED = 127, CERTAIN = 1000, LARGEST_MESSAGE = 20;
constexpr int WIDEST = 64;

// Declared in decoder.py too.
struct Description {
  int64_t bits, checks, rounds, width, units;
  const int32_t *starts, *bit;  // Each check's first edge, and each edge's bit.
  const float *loopiness, *channel, *correction;
};

inline Floats magnitude(Floats x) { return Floats(Ints(x) & INT32_MAX); }
inline Floats ones_where(Ints mask) { return Floats(mask & Ints(all(1))); }

// For a normal x above 0: its exponent, and the series of 2 atanh for a rest between 0.71 and 1.41.
inline Floats log(Floats x) {
  const Ints n = (Ints(x) - 0x3f3504f3) >> 23;
  const Floats rest = Floats(Words(x) - (Words(n) << 23)), z = (rest - 1) / (rest + 1), square = z * z;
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

// The module Channel. `prior` has room for whole vectors.
inline void priors(const Description& d, const double* llr, float* prior) {
  const int64_t n = d.bits, padded = ceil_div(n, LANES) * LANES, width = d.width;
  for (int64_t i = 0; i < n; i++) prior[i] = std::min(std::abs(float(llr[i])), SATURATED);
  std::fill(prior + n, prior + padded, 0.f);
  Floats tops{}, fractions{};
  for (int64_t i = 0; i < padded; i += LANES) {
    const Floats size = load(prior + i);
    tops = larger(tops, size);
    fractions += size - __builtin_convertvector(__builtin_convertvector(size, Ints), Floats);
  }
  float top = 0;
  for (int lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
  const int64_t at_top = std::count(prior, prior + n, top);
  const float limit = at_top > 1 || top == SATURATED ? top : INFINITY;  // The size of the clipped bits.
  const auto noisy = [&](Floats size) { return ones_where((size > 0) & (size < limit)); };

  Floats counts{}, sizes{};
  for (int64_t i = 0; i < padded; i += LANES) counts += noisy(load(prior + i)), sizes += noisy(load(prior + i)) * load(prior + i);
  const float count = sum_of(counts)[0] + 1e-3f, mean = std::max((sum_of(sizes)[0] + 1e-3f * top) / count, 1e-20f);
  const float level = std::clamp(std::log(mean), -3.f, 5.f);

  Floats h[WIDEST], sums[WIDEST];
  const float* weights = d.channel;
  const auto read_bits = [&](Floats size) {
    const Floats relative = at_most(size / mean, 100), x = 2 * log(1 + relative) - 1.4f, clipped = ones_where(size == limit);
    for (int64_t j = 0; j < width; j++) h[j] = relu(weights[j] * x + weights[width + j] * clipped + weights[2 * width + j]);
    return relative;
  };
  std::fill_n(sums, width, Floats{});
  for (int64_t i = 0; i < padded; i += LANES) {
    read_bits(load(prior + i));
    const Floats counted = noisy(load(prior + i));
    for (int64_t j = 0; j < width; j++) sums[j] += counted * h[j];
  }
  float word[WIDEST + 4], hidden[WIDEST];
  for (int64_t j = 0; j < width; j++) word[j] = 4 * std::sqrt(sum_of(sums[j])[0] / count + 0.01f) - 2;
  word[width] = level - 1.5f, word[width + 1] = sum_of(fractions)[0] == 0;
  word[width + 2] = limit == top ? 4.f * at_top / n : 0, word[width + 3] = 8 / std::sqrt(count + 16);
  const float* second = dense(weights + 3 * width, word, width + 4, width, hidden);
  for (int64_t j = 0; j < width; j++) hidden[j] = std::max(hidden[j], 0.f);
  const float *mix = dense(second, hidden, width, width, word), *last = mix + width * width;

  for (int64_t i = 0; i < padded; i += LANES) {
    const Floats relative = read_bits(load(prior + i));
    Floats gain = all(level + last[width]);
    for (int64_t j = 0; j < width; j += 8) {
      Floats y[8];
      for (int a = 0; a < 8; a++) y[a] = all(word[j + a]);
      for (int64_t k = 0; k < width; k++)
        for (int a = 0; a < 8; a++) y[a] += mix[k * width + j + a] * h[k];
      for (int a = 0; a < 8; a++) gain += last[j + a] * relu(y[a]);
    }
    store(prior + i, at_most(relative * exp(at_least(at_most(gain, 10), -87)), SATURATED));
  }
  for (int64_t i = 0; i < n; i++) {
    const float x = float(llr[i]), size = std::abs(x) >= FLT_MAX ? CERTAIN : prior[i];
    prior[i] = x > 0 ? size : -size;
  }
}

// The module Correction.
inline Floats corrected(const Description& d, Floats fresh, Floats old, Floats q, float loopiness) {
  const auto squashed = [](Floats x, float knee) { return x / (knee + magnitude(x)); };
  const Floats u = squashed(fresh, 2), v = squashed(old, 2), w = squashed(q, 2);
  const Floats features[] = {magnitude(u), magnitude(v), magnitude(w), u * v, u * w, all(loopiness)};
  Floats scale = all(d.correction[9 * d.units]), damping = all(d.correction[9 * d.units + 1]);
  for (const float* unit = d.correction; unit < d.correction + 9 * d.units; unit += 9) {
    Floats x = all(unit[6]);
    for (int k = 0; k < 6; k++) x += unit[k] * features[k];
    x = relu(x), scale += unit[7] * x, damping += unit[8] * x;
  }
  fresh += loopiness * squashed(scale, 1) * fresh;
  return at_least(at_most(fresh + loopiness * squashed(damping, 1) * (old - fresh), LARGEST_MESSAGE), -LARGEST_MESSAGE);
}

// The words of one call, which its threads take in turn.
struct Queue {
  const double* llr;
  const float* messages;  // If not null, each word has one round, from these.
  double* out;
  int64_t count;
  std::atomic<int64_t> next{0};
};

class Lanes {
 public:
  explicit Lanes(const Description& d) : d(d), edges(d.starts[d.checks]) {
    for (int64_t c = 0; c < d.checks; c++) degree = std::max<int64_t>(degree, d.starts[c + 1] - d.starts[c]);
    const int64_t size = 3 * d.bits + edges + 3 * degree + ceil_div(d.bits, LANES);
    prior = static_cast<Floats*>(std::memset(memory.reserve(size * LANES), 0, size * sizeof(Floats)));
    beliefs = prior + d.bits, updated = beliefs + d.bits, messages = updated + d.bits, check = messages + edges;
    alone = reinterpret_cast<float*>(check + 3 * degree);
  }

  // Returns the rounds that all its words took together.
  int64_t decode(Queue& words) {
    int64_t word[LANES], left[LANES], busy = 0, rounds = 0;
    for (int lane = 0; lane < LANES; lane++) busy += (word[lane] = fill(lane, words, left[lane])) >= 0;
    while (busy) {
      round(), rounds += busy;
      const Ints failing = broken();
      for (int lane = 0; lane < LANES; lane++) {
        if (word[lane] < 0 || (--left[lane] && failing[lane])) continue;
        for (int64_t i = 0; i < d.bits; i++) words.out[word[lane] * d.bits + i] = beliefs[i][lane];
        busy -= (word[lane] = fill(lane, words, left[lane])) < 0;
      }
    }
    return rounds;
  }

 private:
  // Gives the lane the next word that needs a round, or returns -1.
  int64_t fill(int lane, Queue& words, int64_t& rounds) {
    for (int64_t k; (k = words.next++) < words.count;) {
      priors(d, words.llr + k * d.bits, alone);
      for (int64_t i = 0; i < d.bits; i++) prior[i][lane] = alone[i];
      const float* given = words.messages ? words.messages + k * edges : nullptr;
      for (int64_t e = 0; given && e < edges; e++) alone[d.bit[e]] += given[e];
      if (holds(alone)) {
        std::copy_n(alone, d.bits, words.out + k * d.bits);
        continue;
      }
      for (int64_t i = 0; i < d.bits; i++) beliefs[i][lane] = alone[i];
      for (int64_t e = 0; e < edges; e++) messages[e][lane] = given ? given[e] : 0;
      return rounds = given ? 1 : d.rounds, k;
    }
    return -1;
  }

  bool holds(const float* llr) const {
    bool odd = false;
    for (int64_t c = 0; c < d.checks && !odd; c++)
      for (int64_t e = d.starts[c]; e < d.starts[c + 1]; e++) odd ^= llr[d.bit[e]] > 0;
    return !odd;
  }

  Ints broken() const {
    Ints any{};
    for (int64_t c = 0; c < d.checks; c++) {
      Ints odd{};
      for (int64_t e = d.starts[c]; e < d.starts[c + 1]; e++) odd ^= beliefs[d.bit[e]] > 0;
      any |= odd;
    }
    return any;
  }

  // The tanh rule, on the chance that an odd number of the other bits are wrong. Nothing in it cancels.
  void round() {
    const auto either = [](Floats a, Floats b) { return a + b * (1 - 2 * a); };
    Floats *q = check, *wrong = q + degree, *others = wrong + degree;
    std::copy_n(prior, d.bits, updated);
    for (int64_t c = 0; c < d.checks; c++) {
      const int64_t first = d.starts[c], size = d.starts[c + 1] - first;
      const int32_t* bit = d.bit + first;
      Floats *message = messages + first, before{}, after{};
      Ints odd{};
      for (int64_t k = 0; k < size; k++) {
        q[k] = beliefs[bit[k]] - message[k], odd ^= q[k] > 0;
        const Floats odds = exp(-at_least(at_most(magnitude(q[k]), 60), 1e-6f));
        wrong[k] = odds / (1 + odds), others[k] = before, before = either(before, wrong[k]);
      }
      for (int64_t k = size - 1; k >= 0; k--) {
        const Floats p = at_least(either(others[k], after), 1e-12f), r = at_most(log((1 - p) / p), LARGEST_MESSAGE);
        others[k] = odd ^ (q[k] > 0) ? r : -r, after = either(after, wrong[k]);
      }
      for (int64_t k = 0; k < size; k++)
        updated[bit[k]] += message[k] = corrected(d, others[k], message[k], q[k], d.loopiness[first + k]);
    }
    std::swap(beliefs, updated);
  }

  const Description& d;
  int64_t edges, degree = 0;
  Buffer<float> memory;
  Floats *prior, *beliefs, *updated, *messages, *check;
  float* alone;  // One word's values.
};

struct Decoder {
  const Description description;
  Team team;

  Decoder(const Description& description, int threads) : description(description), team(threads) {}
};

}  // namespace decoding

#pragma GCC visibility push(default)
extern "C" {

void* open_decoder(const void* description, int64_t threads) try {
  return new decoding::Decoder(*static_cast<const decoding::Description*>(description), threads);
} catch (const std::exception&) {
  return nullptr;
}

void close_decoder(void* decoder) { delete static_cast<decoding::Decoder*>(decoder); }

// Returns the rounds that all words took together, or -1 if memory ran out.
int64_t run_decoder(void* opened, const double* llr, const float* messages, double* out, int64_t count) try {
  auto& decoder = *static_cast<decoding::Decoder*>(opened);
  decoding::Queue words{llr, messages, out, count};
  const Lease lease(decoder.team);
  const Workers workers{lease.team};
  const int64_t threads = std::min<int64_t>(workers.size(), ceil_div(count, LANES));
  std::atomic<int64_t> rounds{0};
  workers.for_each(threads, INFINITY, [&](int64_t) { rounds += decoding::Lanes(decoder.description).decode(words); });
  return rounds;
} catch (const std::exception&) {
  return -1;
}
}
#pragma GCC visibility pop
