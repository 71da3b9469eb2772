// The decoder that contains sum-product; train/tasks/decoding/sum_product.py is its original.
//
// A vector holds one edge of each of several checks. So a single word fills the vectors, its messages stay in the
// nearest cache, and its answer does not depend on its batch.
#pragma once
#include "channel.h"
#include "correction.h"
#include "shuffle.h"
#include "team.h"

namespace decoding {

// The checks, or the bits, in bands of as many as a vector has lanes. Those of like degree share a band.
struct Bands {
  std::vector<int32_t> nodes;    // Each lane's node, band by band; or -1.
  std::vector<int32_t> starts;   // Each band's first slot. It has a vector of slots for each edge of its heaviest node.
  std::vector<int32_t> slot_of;  // Each edge's slot.

  // `owners` has each edge's node.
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
      : channel(decoder), rounds(decoder["rounds"].whole(1, 1000)), team(threads) {
    const std::vector<int32_t> check = decoder["check"].array<int32_t>();
    const std::vector<int32_t> bit = decoder["bit"].array<int32_t>(check.size());
    const Span<float> loops = decoder["loopiness"].array<float>(check.size());
    bits = decoder["bits"].whole(1, 1 << 24), edges = check.size();
    sound(0 < edges && edges <= 1 << 26, "code");
    for (int64_t e = 0; e < edges; e++)
      sound(0 <= check[e] && check[e] < edges && 0 <= bit[e] && bit[e] < bits, "code");
    const Bands of_checks(check, 1 + *std::max_element(check.begin(), check.end())), of_bits(bit, bits);

    checks = of_checks.starts, sums = of_bits.starts, slot_of = of_checks.slot_of;
    constexpr int STEP = Correction::TOGETHER * LANES;
    slots = checks.back() = ceil_div(checks.back(), STEP) * STEP, columns = of_bits.nodes.size();
    std::vector<int32_t> bit_of = of_bits.nodes, column_of(columns);
    for (int64_t k = 0; k < columns; k++) column_of[bit_of[k] = bit_of[k] < 0 ? k : bit_of[k]] = k;
    // Padding reads a bit that is certainly 0, and a message that is 0. Both lie past the others.
    std::vector<int32_t> belief_of(slots, columns), message_of(sums.back(), slots);
    loopiness.resize(slots);
    for (int64_t e = 0; e < edges; e++) {
      belief_of[slot_of[e]] = column_of[bit[e]], loopiness[slot_of[e]] = loops[e];
      message_of[of_bits.slot_of[e]] = slot_of[e];
    }
    to_columns = Shuffle(bit_of), to_bits = Shuffle(column_of);
    to_checks = Shuffle(belief_of), to_sums = Shuffle(message_of);
    correction = Correction(decoder["correction"].array<float>(), loopiness);
    batch = team.size() * std::max<int64_t>(32, EDGES_A_THREAD / edges);
  }

  void decode(const Received& words) override {
    const Lease lease(team);
    Workers{lease.team}.share(words.count, 500. * edges * words.count, [&](Turn& turn) {
      states.lend([&] { return std::make_unique<Memory>(columns, slots); }, [&](State& state) {
        int64_t done = 0;
        for (int64_t k; turn.next(k);) done += decode(words, k, state);
        return work += done, true;
      });
    });
  }

 private:
  static constexpr uint32_t SIGN = 1u << 31;
  static constexpr int EDGES_A_THREAD = 1 << 19;  // In one run. More would save nothing, and delay an interrupt.

  struct State {
    float *prior, *beliefs, *room;            // For each column.
    float *messages, *q, *odds, *even, *odd;  // For each slot.
  };

  struct Memory : State {
    Buffer<float> values;

    Memory(int64_t columns, int64_t slots) {
      float* next = values.zeros(3 * (columns + LINE) + 5 * (slots + LINE));
      for (float** part : {&prior, &beliefs, &room}) *part = std::exchange(next, next + columns + LINE);
      for (float** part : {&messages, &q, &odds, &even, &odd}) *part = std::exchange(next, next + slots + LINE);
      beliefs[columns] = -CERTAIN;
    }
  };

  const Channel channel;
  const int64_t rounds;
  Correction correction;
  int64_t slots, columns;             // The bits are kept in the order of their bands, as columns.
  std::vector<int32_t> checks, sums;  // Where each band starts: of the checks, and of the bits.
  std::vector<int32_t> slot_of;
  Shuffle to_columns, to_bits, to_checks, to_sums;
  std::vector<float> loopiness;
  Pool<Memory> states;
  Team team;

  // Returns the number of rounds that the word took.
  int64_t decode(const Received& words, int64_t word, const State& s) const {
    const float* given = words.messages ? words.messages + word * edges : nullptr;
    channel.priors(words.llr + word * bits, bits, s.beliefs, s.room);
    for (int64_t k = 0; k < columns; k += LANES) store(s.prior + k, to_columns(s.beliefs, k));
    std::fill_n(s.messages, slots, 0.f);
    for (int64_t e = 0; given && e < edges; e++) s.messages[slot_of[e]] = given[e];
    given ? believe(s) : void(std::copy_n(s.prior, columns, s.beliefs));
    int64_t done = 0;
    bool failing;
    for (; (failing = tell_checks(s)) && done < (given ? 1 : rounds); done++)
      done || given ? round<false>(s) : round<true>(s);
    for (int64_t k = 0; k < columns; k += LANES) store(s.room + k, to_bits(s.beliefs, k));
    std::copy_n(s.room, bits, words.out + word * bits);
    if (words.holds) words.holds[word] = !failing;
    return done;
  }

  void believe(const State s) const {
    for (size_t band = 0; band + 1 < sums.size(); band++) {
      Floats sum = load(s.prior + band * LANES);
      for (int64_t at = sums[band], end = sums[band + 1]; at < end; at += LANES) sum += to_sums(s.messages, at);
      store(s.beliefs + band * LANES, sum);
    }
  }

  // What each bit tells each of its checks. Returns whether any check fails.
  bool tell_checks(const State s) const {
    Ints failing{};
    for (size_t band = 0; band + 1 < checks.size(); band++) {
      Ints parity{};
      for (int64_t at = checks[band], end = checks[band + 1]; at < end; at += LANES) {
        const Floats belief = to_checks(s.beliefs, at);
        parity ^= belief > 0, store(s.q + at, belief - load(s.messages + at));
      }
      failing |= parity;
    }
    return sum_of(ones_where(failing))[0];
  }

  static Floats squashed(Floats x, float knee) { return x / (knee + magnitude(x)); }

  // exp(-x), as a power of 2. It takes fewer steps than `exp`, and errs by no more than the rounding of x does.
  static Floats odds_of(Floats x) {
    constexpr float ROUNDS_TO_WHOLE = 12582912, FACTOR = -1.44269504f;
    const Floats shifted = x * FACTOR + ROUNDS_TO_WHOLE, rest = x * FACTOR - (shifted - ROUNDS_TO_WHOLE);
    Floats y = all(0.00132647274f);
    for (float c : {0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f}) y = y * rest + c;
    return Floats(Words(y) + (Words(shifted) << 23));
  }

  // FIRST is a round whose old messages are all 0.
  // Each pass has short chains of dependent instructions, and few enough divisions to hide behind its other work.
  template <bool FIRST>
  void round(const State s) const {
    const int64_t end = slots;
    for (int64_t at = 0; at < end; at += LANES) {
      const Floats q = load(s.q + at);  // A product of two odds stays a normal number.
      store(s.odds + at, odds_of(at_least(at_most(magnitude(q), 40), 1e-6f))), store(s.q + at, squashed(q, 2));
    }
    for (size_t band = 0; band + 1 < checks.size(); band++) tanh_rule(s, checks[band], checks[band + 1]);
    float *const fresh = s.odds, *const u = s.even, *const v = s.odd;
    for (int64_t at = 0; at < end; at += LANES) {
      const Floats odd = load(s.odd + at), ratio = log_of_ratio(load(s.even + at), at_least(magnitude(odd), 1e-12f));
      const Floats message = Floats(Words(at_most(ratio, LARGEST_MESSAGE)) ^ (Words(odd) & SIGN));
      store(fresh + at, message), store(u + at, squashed(message, 2));
      if (!FIRST) store(v + at, squashed(load(s.messages + at), 2));
    }
    correction.apply<FIRST>(u, v, s.q);
    const float* const loops = loopiness.data();
    for (int64_t at = 0; at < end; at += LANES) {
      const Floats scale = load(u + at), damping = load(v + at), a = 1 + magnitude(scale), b = 1 + magnitude(damping);
      const Floats share = load(loops + at) / (a * b), scaled = load(fresh + at) * (1 + scale * b * share);
      const Floats message = scaled + damping * a * share * (load(s.messages + at) - scaled);
      store(s.messages + at, at_least(at_most(message, LARGEST_MESSAGE), -LARGEST_MESSAGE));
    }
    believe(s);
  }

  // For each edge of a band, the weights of an even and of an odd number of wrong bits among its check's others.
  // Nothing in that cancels. The second weight also carries the sign of the message.
  static void tanh_rule(const State& s, int64_t first, int64_t end) {
    const auto is_one = [&](int64_t at) { return load(s.q + at) > 0 ? Words{} + SIGN : Words{}; };
    Floats even = all(1), odd{};
    const auto take_in = [&](int64_t at) {
      const Floats odds = load(s.odds + at), before = even;
      even += odds * odd, odd += odds * before;
      if (__builtin_expect(at % (32 * LANES) == 0, 0)) odd /= even, even = all(1);  // Each step may double them.
    };
    Words signs = Words{} + SIGN;
    for (int64_t at = first; at < end; at += LANES)
      store(s.even + at, even), store(s.odd + at, odd), take_in(at), signs ^= is_one(at);
    even = all(1), odd = Floats{};
    for (int64_t at = end; (at -= LANES) >= first; take_in(at)) {
      const Floats a = load(s.even + at), b = load(s.odd + at);
      store(s.even + at, a * even + b * odd), store(s.odd + at, Words(a * odd + b * even) ^ signs ^ is_one(at));
    }
  }
};

}  // namespace decoding
