// Encoded graphs in each backend's own layout. ../compiled.py describes the layouts.
#pragma once
#include "graph.h"
#include "library/tasks/colours.h"

// Static shapes. A bucket is a row of numbers: these three, the size of each axis, and the place of each tensor.
enum BucketField { ROUNDS, BATCH, INPUT_BYTES, AXES };

class Placed {
 public:
  Placed(const Encoder& encoder, PyObject* given, double* answer) : n(encoder.nodes_of(given)) {
    GraphEncoder::Room room;
    GraphArrays(given, n).encode(encoder, graph, room, answer);
  }

  // Colours are worked out only if a bucket could use them.
  bool fits(const int64_t* bucket) {
    const int64_t* axes = bucket + AXES;
    if (graph.sizes[0] > axes[0] || n > axes[1]) return false;
    for (int64_t t = 0; t < bucket[ROUNDS]; t++) {
      if (t == int64_t(rounds.size())) refine();
      if (int64_t(rounds[t].classes.size()) > axes[2 + t]) return false;
    }
    return true;
  }

  // The first slot clears the whole batch, since padding is zeros.
  void write(const Encoder& encoder, const int64_t* bucket, int64_t slot, char* buffer) const {
    const int64_t *axes = bucket + AXES, *places = axes + 2 + bucket[ROUNDS];
    auto next = [&](const auto& values, int64_t columns, int64_t padded_rows, int64_t padded_columns) {
      char* to = buffer + *places++ + 4 * slot * padded_rows * padded_columns;
      for (size_t at = 0; at < values.size(); at += columns, to += 4 * padded_columns)
        std::memcpy(to, &values[at], 4 * columns);
    };
    if (!slot) std::memset(buffer, 0, bucket[INPUT_BYTES]);
    next(graph.tensors[Encoder::TABLE].reals, encoder.width, axes[0], encoder.width);
    next(index(), n, axes[1], axes[1]);
    next(std::vector<float>(n, 1), n, 1, axes[1]);
    if (encoder.distances) next(graph.tensors[Encoder::DISTANCE].reals, n, axes[1], axes[1]);
    for (int64_t t = 0; t < bucket[ROUNDS]; t++) {
      std::vector<int32_t> pick;
      std::vector<float> size;
      for (size_t k = 0; k < rounds[t].classes.size(); k++) {
        const auto [i, j, pairs] = rounds[t].classes[k];
        pick.insert(pick.end(), {i, j, rounds[t].parent[k]});
        size.insert(size.end(), {float(i == j ? pairs : 0), float(i == j ? 0 : pairs)});
      }
      next(pick, 3, axes[2 + t], 3);
      next(size, 2, axes[2 + t], 2);
      if (t + 1 < bucket[ROUNDS]) next(rounds[t].index, n, axes[1], axes[1]);
    }
  }

  std::vector<int64_t> sizes(const int64_t* bucket) const {
    std::vector<int64_t> found{graph.sizes[0], n};
    for (int64_t t = 0; t < bucket[ROUNDS]; t++) found.push_back(rounds[t].classes.size());
    return found;
  }

 private:
  const int64_t n;
  Encoded graph;
  Colours colours;
  std::vector<ColourRound> rounds;

  const std::vector<int32_t>& index() const { return graph.tensors[Encoder::INDEX].wholes; }

  void refine() {
    if (rounds.empty()) colours.start(index().data(), n);
    colours.refine([](int64_t count, double, const auto& task) {
      for (int64_t k = 0; k < count; k++) task(k);
    });
    rounds.push_back(colours);
  }
};
