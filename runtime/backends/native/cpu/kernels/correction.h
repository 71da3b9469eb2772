// The network of the module Correction, in train/tasks/decoding/sum_product.py. Most of a round's time is spent here.
//
// Two things are worked out beforehand, so that a unit costs six multiplications and not eight. One is its input from
// an edge's loopiness. The other is its weight in the scale, which moves into its own weights.
#pragma once
#include "vectors.h"

namespace decoding {

class Correction {
 public:
  static constexpr int TOGETHER = LANES == 16 ? 3 : 2;  // Vectors that go through the network side by side.

  Correction() = default;

  // For each unit its six weights, its bias and its two outgoing weights; then the two last biases.
  Correction(Span<float> given, const std::vector<float>& loopiness) {
    sound(given.size % 9 == 2 && given.size < 9 * 66, "correction");
    std::copy(given.end() - 2, given.end(), biases);
    std::vector<std::array<float, 2>> from_loopiness;
    for (const bool lowers : {true, false}) {
      lowering = lowers ? 0 : units.size();
      for (const float* w = given.data; w < given.end() - 2; w += 9)
        if (const float size = std::max(std::abs(w[7]), 0x1p-40f); (w[7] < 0) == lowers) {
          units.push_back({{w[0] * size, w[2] * size, w[4] * size, w[1] * size, w[3] * size}, w[8] / size});
          from_loopiness.push_back({w[5] * size, w[6] * size});
        }
    }
    std::map<std::string_view, int64_t> known;  // A code has few distinct vectors of loopiness.
    for (size_t at = 0; at < loopiness.size(); at += LANES) {
      const std::string_view bytes(reinterpret_cast<const char*>(&loopiness[at]), sizeof(Floats));
      base_of.push_back(known.emplace(bytes, known.size() * units.size() * LANES).first->second);
    }
    bases.reserve(known.size() * units.size() * LANES + 1);
    for (auto [bytes, at] : known)
      for (const auto& [weight, bias] : from_loopiness)
        store(bases.data() + at, weight * load(bytes.data()) + bias), at += LANES;
  }

  // Reads the squashed messages. Leaves the scale in u, and the damping in v. With FIRST, v is known to be 0.
  template <bool FIRST>
  void apply(float* u, float* v, const float* w) const {
    constexpr int FEATURES = FIRST ? 3 : 5;
    const Unit *const first = units.data(), *const middle = first + lowering, *const last = first + units.size();
    for (size_t vector = 0, end = base_of.size(); vector < end; vector += TOGETHER) {
      Floats features[TOGETHER][5], scale[TOGETHER], damping[TOGETHER];
      const float* base[TOGETHER];
      const auto each = [&](const auto& act) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int k = 0; k < TOGETHER; k++) act(k, (vector + k) * LANES);
      };
      const auto add_units = [&](const Unit* unit, const Unit* until) __attribute__((always_inline)) {
        for (; unit < until; unit++)
          each([&](int k, size_t) {
            Floats x = load(base[k] + (unit - first) * LANES);
            for (int j = 0; j < FEATURES; j++) x += unit->weights[j] * features[k][j];
            x = relu(x), scale[k] += x, damping[k] += unit->damping * x;
          });
      };
      each([&](int k, size_t at) {
        const Floats a = load(u + at), b = load(v + at), c = load(w + at);
        const Floats own[] = {magnitude(a), magnitude(c), a * c, magnitude(b), a * b};
        for (int j = 0; j < FEATURES; j++) features[k][j] = own[j];
        scale[k] = Floats{}, damping[k] = all(biases[1]), base[k] = bases.data() + base_of[vector + k];
      });
      add_units(first, middle), each([&](int k, size_t) { scale[k] = biases[0] - scale[k]; }), add_units(middle, last);
      each([&](int k, size_t at) { store(u + at, scale[k]), store(v + at, damping[k]); });
    }
  }

 private:
  struct Unit {
    float weights[5], damping;
  };
  std::vector<Unit> units;  // Those that lower the scale come first.
  int64_t lowering = 0;
  float biases[2] = {};
  Buffer<float> bases;           // For a vector of edges, a vector for each unit.
  std::vector<int64_t> base_of;
};

}  // namespace decoding
