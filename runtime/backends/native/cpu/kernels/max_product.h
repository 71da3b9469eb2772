// The operator MaxProduct, apart from its network. train/tasks/factors/neural_max_product.py is its original,
// and runtime/tasks/factors/join_graph.py describes the tables.
#pragma once
#include "indices.h"

// For each result, the values that it sums or maximises over. A vector of results keeps only as many as it needs.
class Lookup {
 public:
  // Column c lists at(0, c), at(1, c), and so on. The first 0 ends it, and finds a value that changes nothing.
  template <class At>
  void build(int64_t depth, int64_t count, const At& at) {
    columns = count, indices.clear(), ends.clear();
    for (int64_t first = 0; first < count; first += LANES) {
      const int64_t lanes = std::min<int64_t>(LANES, count - first);
      for (int64_t d = 0; d < depth; d++) {
        int32_t found[LANES] = {}, any = 0;
        for (int64_t lane = 0; lane < lanes; lane++) any |= found[lane] = at(d, first + lane);
        if (!any) break;
        indices.insert(indices.end(), found, found + LANES);
      }
      ends.push_back(indices.size());
    }
  }

  // out = the largest of the values, or `start` plus their sum. Both have room for whole vectors.
  template <bool MAXIMUM>
  void apply(const float* values, const float* start, float* out, Workers workers) const {
    workers.for_rows(ends.size(), 24. * indices.size(), [&](int64_t first, int64_t end) {
      const int32_t* index = indices.data() + (first ? ends[first - 1] : 0);
      for (int64_t k = first; k < end; k++) {
        Floats y = MAXIMUM ? all(values[0]) : load(start + k * LANES);
        for (const int32_t* last = indices.data() + ends[k]; index < last; index += LANES)
          y = MAXIMUM ? larger(y, gather(values, index)) : y + gather(values, index);
        store(out + k * LANES, y);
      }
    });
  }

  size_t bytes() const { return 4 * indices.capacity() + 8 * ends.capacity(); }

  int64_t columns = 0;

 private:
  std::vector<int32_t> indices;
  std::vector<int64_t> ends;
};

class MaxProduct {
 public:
  // As in runtime/program/iterations.py, and ../calls.py.
  enum In {
    ROWS, UNARY, ALLOWED, TABLES, JOINT_ON_CYCLE,
    EDGE_VARIABLE, EDGE_ENTRIES, ENTRY_EDGES, JOINT_ENTRIES, ENTRY_JOINTS, INPUTS,
  };
  enum Size { VARIABLES, STATES, JOINT_STATES, WIDTH, ARITY, JOINT_WIDTH, JOINT_ARITY, SIZES };
  static constexpr int NOTES = 4;

  // `wanted` has the number of each of those inputs, and then each of those axes.
  void start(const Table* inputs, Sizes of_item, const int32_t* wanted) {
    int64_t sizes[SIZES];
    for (int k = 0; k < INPUTS; k++) in[k] = inputs[wanted[k]];
    for (int k = 0; k < SIZES; k++) sizes[k] = of_item(wanted[INPUTS + k]);
    const int64_t entries = in[TABLES].rows;
    variables = sizes[VARIABLES], states = sizes[STATES], joint_states = sizes[JOINT_STATES];
    edges = in[EDGE_VARIABLE].rows, sides = 2 * in[JOINT_ON_CYCLE].rows;
    const auto list = [&](Lookup& lookup, Table table, int64_t depth, int64_t count) {
      lookup.build(depth, count, [=](int64_t d, int64_t c) { return table[d * count + c]; });
    };
    const auto list_pairs = [&](Lookup& lookup, Table table, int64_t depth, int32_t columns) {
      lookup.build(depth, entries, [=](int64_t d, int64_t c) {
        return table[2 * (d * entries + c)] * columns + table[2 * (d * entries + c) + 1];
      });
    };
    list(for_edges, in[EDGE_ENTRIES], sizes[WIDTH], edges * states);
    list(for_joints, in[JOINT_ENTRIES], sizes[JOINT_WIDTH], sides * joint_states);
    list_pairs(from_edges, in[ENTRY_EDGES], sizes[ARITY], states);
    list_pairs(from_joints, in[ENTRY_JOINTS], sizes[JOINT_ARITY], joint_states);

    const int64_t on_edges = edges * states, on_variables = variables * states, on_joints = sides * joint_states;
    const int64_t rows = in[ROWS].rows;
    const std::pair<float**, int64_t> parts[] = {
        {&tables, entries}, {&total, 1 + entries},
        {&arriving, states + on_edges}, {&fresh, on_edges}, {&message, on_edges}, {&push, on_edges},
        {&crossing, joint_states + on_joints}, {&joint, on_joints}, {&fresh_joint, on_joints},
        {&unary, on_variables}, {&beliefs, on_variables}, {&noted, NOTES * on_variables}, {&share, variables},
        {&notes, NOTES * rows}, {&curved, 5 * rows}};
    int64_t size = 0;
    for (const auto& part : parts) size += part.second + LANES;
    float* next = memory.reserve(size);
    std::fill_n(next, size, 0.f);
    for (const auto& part : parts) *part.first = std::exchange(next, next + part.second + LANES);
    places.resize(rows);
    for (int64_t r = 0; r < rows; r++) {
      const int32_t slot = in[ROWS][r], edge = slot / states, variable = in[EDGE_VARIABLE][edge];
      places[r] = {slot, edge, variable, int32_t(variable * states + slot % states)};
    }
    std::copy_n(reals(TABLES), entries, tables), total[0] = ABSENT;
    for (int64_t k = 0; k < on_variables; k++) unary[k] = reals(ALLOWED)[k] > 0 ? reals(UNARY)[k] : ABSENT;
    for (int64_t e = 0; e < edges; e++) share[in[EDGE_VARIABLE][e]]++;
    for (int64_t i = 0; i < variables; i++) share[i] = 1 / std::max(share[i], 1.f);
    believe();
  }

  // `kept` is the share of its old message that a joint on a cycle keeps.
  void propagate(float kept, int64_t width, Rows& out, Workers workers) {
    float *to_factor = arriving + states, *over = crossing + joint_states;  // After the zeros that padding finds.
    for (int64_t e = 0; e < edges; e++) {
      const float* belief = beliefs + in[EDGE_VARIABLE][e] * states;
      for (int64_t k = 0, at = e * states; k < states; k++, at++) to_factor[at] = belief[k] - message[at] + push[at];
    }
    normalise(to_factor, edges, states, FORBIDDEN);
    for (int64_t side = 0; side < sides; side++)
      std::copy_n(joint + (side ^ 1) * joint_states, joint_states, over + side * joint_states);
    from_edges.apply<false>(arriving, tables, total + 1, workers);
    if (sides) from_joints.apply<false>(crossing, total + 1, total + 1, workers);
    const auto send = [&](const Lookup& lookup, const float* own, float* sent, int64_t count, int64_t size) {
      lookup.apply<true>(total, nullptr, sent, workers);
      for (int64_t k = 0; k < lookup.columns; k++) sent[k] -= own[k];
      normalise(sent, count, size, FORBIDDEN);
    };
    send(for_edges, to_factor, fresh, edges, states);
    send(for_joints, over, fresh_joint, sides, joint_states);
    for (int64_t side = 0; side < sides; side++) {
      const float old = kept * reals(JOINT_ON_CYCLE)[side / 2];
      for (int64_t k = side * joint_states; k < (side + 1) * joint_states; k++)
        joint[k] = fresh_joint[k] + old * (joint[k] - fresh_joint[k]);
    }
    describe(width, out);
  }

  void correct(const Rows& y) {
    const int64_t rows = y.count;
    for (int64_t r = 0; r < rows; r++) {
      curved[NOTES * rows + r] = -y[r][0];
      store(curved + NOTES * r, -2 * load<Notes>(y[r] + 3));
    }
    for (int64_t k = 0; k < 5 * rows; k += LANES)
      store(curved + k, 1 / (1 + exp(at_least(at_most(load(curved + k), 80), -80))));
    for (int64_t r = 0; r < rows; r++) {
      const int32_t at = places[r].slot;
      fresh[at] += curved[NOTES * rows + r] * (message[at] - fresh[at]) + y[r][1], push[at] = y[r][2];
    }
    std::swap(message, fresh);
    std::fill_n(noted, NOTES * variables * states, 0.f);
    for (int64_t r = 0; r < rows; r++) {
      const Notes own = 2 * load<Notes>(curved + NOTES * r) - 1;  // tanh, from the logistic function.
      float* sum = noted + NOTES * places[r].state;
      store(notes + NOTES * r, own), store(sum, load<Notes>(sum) + own * share[places[r].variable]);
    }
    believe();
  }

  // The scores. The first note says how far to trust the beliefs.
  void answer(Rows& out) const {
    out.shape(variables * states, 1);
    std::fill(out[0], out[out.count], 0.f);
    for (int64_t first = 0; first < out.count; first += states) {
      float trust = 0, count = 0;
      for (int64_t k = first; k < first + states; k++)
        trust += noted[NOTES * k] * reals(ALLOWED)[k], count += reals(ALLOWED)[k];
      const float factor = SHARPNESS * std::exp(3 * trust / std::max(count, 1.f));
      for (int64_t k = first; k < first + states; k++) out[k][0] = std::max(factor * beliefs[k], LOWEST);
    }
  }

  size_t bytes() const {
    const size_t lookups = from_edges.bytes() + from_joints.bytes() + for_edges.bytes() + for_joints.bytes();
    return lookups + memory.bytes() + places.capacity() * sizeof(Place);
  }

 private:
  static constexpr float ABSENT = -1e9, FORBIDDEN = -100, SHARPNESS = 4, LOWEST = -30;
  using Notes = float __attribute__((vector_size(4 * NOTES)));
  struct Place {
    int32_t slot, edge, variable, state;  // A row's place among all edges' states, and among all variables'.
  };

  const float* reals(In which) const { return static_cast<const float*>(in[which].data); }

  // Each row's largest value becomes 0. A NaN stays.
  static void normalise(float* x, int64_t rows, int64_t size, float least) {
    for (float* end = x + rows * size; x < end; x += size) {
      float top = x[0];
      int64_t k = 0;
      if (size >= LANES) {
        Floats tops = load(x);
        for (k = LANES; k + LANES <= size; k += LANES) tops = at_least(tops, load(x + k));
        top = across(tops, [](Floats a, Floats b) { return at_least(a, b); })[0];
      }
      for (; k < size; k++) top = std::max(top, x[k]);
      for (k = 0; k + LANES <= size; k += LANES) store(x + k, at_least(load(x + k) - top, least));
      for (; k < size; k++) x[k] = std::max(x[k] - top, least);
    }
  }

  void believe() {
    std::fill_n(beliefs, variables * states, 0.f);
    for (int64_t e = 0; e < edges; e++) {
      float* belief = beliefs + in[EDGE_VARIABLE][e] * states;
      for (int64_t k = 0; k < states; k++) belief[k] += message[e * states + k];
    }
    for (int64_t k = 0; k < variables * states; k++) beliefs[k] += unary[k];
    normalise(beliefs, variables, states, -INFINITY);
  }

  // What the network reads: the new message, the old one and the belief, in two ways; and three kinds of notes.
  void describe(int64_t width, Rows& out) {
    const int64_t rows = places.size();
    out.shape(rows, width);
    std::fill(out[0], out[rows], 0.f);
    for (int64_t r = 0; r < rows; r++) {
      const float seen[] = {fresh[places[r].slot], message[places[r].slot], beliefs[places[r].state]};
      for (int k = 0; k < 3; k++)
        curved[3 * r + k] = std::min(std::max(seen[k], -8.f), 1.f), out[r][k] = curved[3 * r + k] / 2;
    }
    for (int64_t k = 0; k < 3 * rows; k += LANES)
      store(curved + k, exp(2 * at_least(at_most(load(curved + k), 1), -8)));
    for (int64_t first = 0, end; first < rows; first = end) {
      Notes pooled = {};
      for (end = first; end < rows && places[end].edge == places[first].edge; end++)
        pooled += load<Notes>(notes + NOTES * end);
      pooled /= float(end - first);
      for (int64_t r = first; r < end; r++) {
        std::memcpy(out[r] + 3, curved + 3 * r, 12);
        store(out[r] + 6, load<Notes>(notes + NOTES * r));
        store(out[r] + 6 + NOTES, load<Notes>(noted + NOTES * places[r].state));
        store(out[r] + 6 + 2 * NOTES, pooled);
      }
    }
  }

  Table in[INPUTS];
  int64_t variables = 0, states = 0, edges = 0, sides = 0, joint_states = 0;
  Lookup from_edges, from_joints, for_edges, for_joints;
  std::vector<Place> places;
  Buffer<float> memory;
  float *tables, *total;                     // On the entries.
  float *arriving, *fresh, *message, *push;  // On the edges' states.
  float *crossing, *joint, *fresh_joint;       // On the states of the joints' sides.
  float *unary, *beliefs, *noted, *share;    // On the variables' states; and 1 over each variable's edges.
  float *notes, *curved;                     // On the network's rows; and room for what goes through exp.
};
