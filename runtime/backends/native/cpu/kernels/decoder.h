// The decoder that contains sum-product; train/tasks/decoding/sum_product.py is its original.
//
// A vector holds one edge of each of several checks. So a single word fills the vectors, its messages stay in the
// nearest cache, and its answer does not depend on its batch.
#pragma once
#include "channel.h"
#include "team.h"

namespace decoding {

// The checks, or the bits, in bands of as many as a vector has lanes. Those of like degree share a band.
struct Bands {
  std::vector<int32_t> nodes;    // Each lane's, band by band; or -1.
  std::vector<int32_t> starts;   // Each band's first slot. It has a vector of slots for each edge of its heaviest node.
  std::vector<int32_t> slot_of;  // Each edge's.

  // From each edge's node.
  Bands(const std::vector<int32_t>& owners, int64_t count) : nodes(count), starts{0}, slot_of(owners.size()) {
    std::vector<int32_t> degree(count), next(count);
    for (const int32_t node : owners) degree[node]++;
    std::iota(nodes.begin(), nodes.end(), 0);
    std::stable_sort(nodes.begin(), nodes.end(), [&](int32_t a, int32_t b) { return degree[a] > degree[b]; });
    for (int64_t first = 0; first < count; first += LANES) {
      for (int64_t k = first; k < std::min(count, first + LANES); k++) next[nodes[k]] = starts.back() + k - first;
      starts.push_back(starts.back() + LANES * degree[nodes[first]]);
    }
    for (size_t edge = 0; edge < owners.size(); edge++) slot_of[edge] = next[owners[edge]], next[owners[edge]] += LANES;
    nodes.resize(ceil_div(count, LANES) * LANES, -1);
  }
};

class Decoder : public Runner {
 public:
  Decoder(const Node& decoder, int threads)
      : channel(decoder), rounds(decoder["rounds"].whole(1, 1000)), correction(decoder["correction"].array<float>()),
        team(threads) {
    const std::vector<int32_t> check = decoder["check"].array<int32_t>(), bit = decoder["bit"].array<int32_t>(check.size());
    const Span<float> loops = decoder["loopiness"].array<float>(check.size());
    bits = decoder["bits"].whole(1, 1 << 24), edges = check.size();
    sound(correction.size() % UNIT == 2 && 0 < edges && edges <= 1 << 26, "code");
    for (int64_t e = 0; e < edges; e++) sound(0 <= check[e] && check[e] < edges && 0 <= bit[e] && bit[e] < bits, "code");
    const Bands of_checks(check, 1 + *std::max_element(check.begin(), check.end())), of_bits(bit, bits);

    checks = of_checks.starts, sums = of_bits.starts, slot_of = of_checks.slot_of, bit_of = of_bits.nodes;
    slots = ceil_div(checks.back(), TOGETHER * LANES) * TOGETHER * LANES, columns = bit_of.size();
    column_of.resize(columns);
    for (int64_t k = 0; k < columns; k++) column_of[bit_of[k] = bit_of[k] < 0 ? k : bit_of[k]] = k;
    // Padding reads a bit that is certainly 0, and a message that is 0. Both lie past the others.
    belief_of.assign(slots, columns), loopiness.resize(slots), message_of.assign(sums.back(), slots);
    for (int64_t e = 0; e < edges; e++) {
      belief_of[slot_of[e]] = column_of[bit[e]], loopiness[slot_of[e]] = loops[e];
      message_of[of_bits.slot_of[e]] = slot_of[e];
    }
    batch = team.size() * std::max<int64_t>(32, EDGES_A_THREAD / edges);
  }

  void decode(const Received& words) override {
    const Lease lease(team);
    Workers{lease.team}.share(words.count, 500. * edges * words.count, [&](Turn& turn) {
      states.lend([&] { return std::make_unique<State>(columns, slots); }, [&](State& state) {
        int64_t done = 0;
        for (int64_t k; turn.next(k);)
          done += decode(words.llr + k * bits, words.messages ? words.messages + k * edges : nullptr, words.out + k * bits, state);
        return work += done, true;
      });
    });
  }

 private:
  static constexpr int UNIT = 9;                       // The weights of one unit of the correction.
  static constexpr int TOGETHER = LANES == 16 ? 3 : 2;  // Vectors that go through it side by side.
  static constexpr int EDGES_A_THREAD = 1 << 19;       // In one run. More would save nothing, and delay an interrupt.

  struct State {
    Buffer<float> memory;
    float *prior, *beliefs, *room;                  // For each column.
    float *messages, *q, *odds, *even, *odd, *sign;  // For each slot.

    State(int64_t columns, int64_t slots) {
      float* next = memory.zeros(3 * (columns + LINE) + 6 * (slots + LINE));
      for (float** part : {&prior, &beliefs, &room}) *part = std::exchange(next, next + columns + LINE);
      for (float** part : {&messages, &q, &odds, &even, &odd, &sign}) *part = std::exchange(next, next + slots + LINE);
      beliefs[columns] = -CERTAIN, std::fill(even, sign, 1.f);
    }
  };

  const Channel channel;
  const int64_t rounds;
  const std::vector<float> correction;
  int64_t slots, columns;              // The bits are kept in the order of their bands, as columns.
  std::vector<int32_t> checks, sums;   // Where each band starts: of the checks, and of the bits.
  std::vector<int32_t> bit_of, column_of, slot_of, belief_of, message_of;
  std::vector<float> loopiness;
  Pool<State> states;
  Team team;

  // Returns its rounds.
  int64_t decode(const float* llr, const float* given, float* out, const State& s) const {
    channel.priors(llr, bits, s.beliefs, s.room);
    for (int64_t k = 0; k < columns; k += LANES) store(s.prior + k, gather(s.beliefs, &bit_of[k]));
    std::fill_n(s.messages, slots, 0.f);
    for (int64_t e = 0; given && e < edges; e++) s.messages[slot_of[e]] = given[e];
    given ? believe(s) : void(std::copy_n(s.prior, columns, s.beliefs));
    int64_t done = 0;
    for (; done < (given ? 1 : rounds) && tell_checks(s); done++) tanh_rule(s), correct(s), believe(s);
    for (int64_t i = 0; i < bits; i++) out[i] = s.beliefs[column_of[i]];
    return done;
  }

  void believe(const State& s) const {
    for (size_t band = 0; band + 1 < sums.size(); band++) {
      Floats sum = load(s.prior + band * LANES);
      for (int64_t at = sums[band]; at < sums[band + 1]; at += LANES) sum += gather(s.messages, &message_of[at]);
      store(s.beliefs + band * LANES, sum);
    }
  }

  // What each bit tells each of its checks. Returns whether any check fails.
  bool tell_checks(const State& s) const {
    Ints failing{};
    for (size_t band = 0; band + 1 < checks.size(); band++) {
      Ints parity{};
      for (int64_t at = checks[band]; at < checks[band + 1]; at += LANES) {
        const Floats belief = gather(s.beliefs, &belief_of[at]), q = belief - load(s.messages + at);
        parity ^= belief > 0, store(s.q + at, q);
        store(s.odds + at, exp(-at_least(at_most(magnitude(q), 40), 1e-6f)));  // A product of two stays normal.
      }
      failing |= parity;
    }
    return sum_of(ones_where(failing))[0];
  }

  // For each edge, the weights of an even and of an odd number of wrong bits among the others. Nothing in it cancels.
  void tanh_rule(const State& s) const {
    const auto take_in = [&](Floats& even, Floats& odd, int64_t at) {
      const Floats odds = load(s.odds + at), before = even;
      even += odds * odd, odd += odds * before;
      if (at % (32 * LANES) == 0) odd /= even, even = all(1);  // Each step may double them.
    };
    for (size_t band = 0; band + 1 < checks.size(); band++) {
      Floats even = all(1), odd{};
      Ints parity{};
      for (int64_t at = checks[band]; at < checks[band + 1]; at += LANES)
        store(s.even + at, even), store(s.odd + at, odd), take_in(even, odd, at), parity ^= load(s.q + at) > 0;
      even = all(1), odd = Floats{};
      for (int64_t at = checks[band + 1]; (at -= LANES) >= checks[band]; take_in(even, odd, at)) {
        const Floats a = load(s.even + at), b = load(s.odd + at);
        store(s.even + at, a * even + b * odd), store(s.odd + at, a * odd + b * even);
        store(s.sign + at, parity ^ (load(s.q + at) > 0) ? all(1) : all(-1));
      }
    }
  }

  // The module Correction, on the messages of the tanh rule.
  void correct(const State& s) const {
    const auto squashed = [](Floats x, float knee) { return x / (knee + magnitude(x)); };
    for (int64_t at = 0; at < slots; at += LANES) {
      const Floats even = load(s.even + at), odd = at_least(load(s.odd + at), 1e-12f);
      store(s.odds + at, load(s.sign + at) * at_most(log_of_ratio(even, odd), LARGEST_MESSAGE));
    }
    const float* const last = &correction.back() - 1;
    for (int64_t first = 0; first < slots; first += TOGETHER * LANES) {
      Floats features[TOGETHER][6], scale[TOGETHER], damping[TOGETHER];
      const auto each = [&](const auto& act) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int k = 0; k < TOGETHER; k++) act(k, first + k * LANES);
      };
      each([&](int k, int64_t at) {
        const Floats u = squashed(load(s.odds + at), 2), v = squashed(load(s.messages + at), 2), w = squashed(load(s.q + at), 2);
        const Floats own[] = {magnitude(u), magnitude(v), magnitude(w), u * v, u * w, load(&loopiness[at])};
        for (int j = 0; j < 6; j++) features[k][j] = own[j];
        scale[k] = all(last[0]), damping[k] = all(last[1]);
      });
      for (const float* unit = correction.data(); unit < last; unit += UNIT)
        each([&](int k, int64_t) {
          Floats x = all(unit[6]);
          for (int j = 0; j < 6; j++) x += unit[j] * features[k][j];
          x = relu(x), scale[k] += unit[7] * x, damping[k] += unit[8] * x;
        });
      each([&](int k, int64_t at) {
        Floats fresh = load(s.odds + at);
        fresh += features[k][5] * squashed(scale[k], 1) * fresh;
        fresh += features[k][5] * squashed(damping[k], 1) * (load(s.messages + at) - fresh);
        store(s.messages + at, at_least(at_most(fresh, LARGEST_MESSAGE), -LARGEST_MESSAGE));
      });
    }
  }
};

}  // namespace decoding
