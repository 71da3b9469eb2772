// `GraphEncoding.encode` and the codec's `finish`, with the same rows in the same order.
#pragma once
#include <unordered_map>

#include "graph.h"

// Labels by their bytes in an array. One that is a whole number is known as a number and as text.
struct Vocabulary {
  std::unordered_map<std::string, int64_t> numbers, texts;
  bool needed;  // Otherwise it holds only the label 0, which says nothing.

  int64_t slot(const Array& labels, int64_t k) const {
    if (!labels) return expect(!needed), 0;
    size_t size = labels.item_size();
    while (labels.has_text() && size && !std::memcmp(labels.at(k) + size - 4, "\0\0\0", 4)) size -= 4;
    const auto& known = labels.has_text() ? texts : numbers;
    const auto found = known.find(std::string(labels.at(k), size));
    expect(found != known.end());
    return found->second;
  }
};

struct Scaling {
  std::vector<double> mean, deviation;

  void apply(const Array& values, int64_t k, double* to) const {
    expect(values.columns == int64_t(mean.size()));
    for (size_t c = 0; c < mean.size(); c++) to[c] = (values.real(k, c) - mean[c]) / deviation[c] + 0.0;
  }
};

struct Encoded {
  int64_t n = 0, rows = 0;
  std::vector<float> table, distance;
  std::vector<int32_t> index;
};

// A graph's arrays. They are found with the GIL, and can then be read without it.
struct GraphView {
  const int64_t n;
  const Array edges, labels, features, kinds, weights, positions;

  GraphView(PyObject* graph, int64_t n)
      : n(n),
        edges(field(graph, EDGES)),
        labels(part(graph, NODE_LABELS, n)),
        features(part(graph, NODE_FEATURES, n)),
        kinds(part(graph, EDGE_LABELS, edges.rows)),
        weights(part(graph, EDGE_FEATURES, edges.rows)),
        positions(part(graph, POSITIONS, n)) {
    expect(edges.has_integers() && edges.columns == 2);
  }

 private:
  static Array part(PyObject* graph, int which, int64_t rows) {
    const Object value = field(graph, which);
    expect(value == Py_None || PyObject_Size(value) == rows);
    return Array(value);
  }
};

struct Encoder {
  PyObject* graph_type;  // The module that made the encoder keeps it alive.
  bool authors, distances;
  int64_t most_nodes, features_at, edge_labels_at, edge_features_at, degrees_at, width;
  Vocabulary node_labels, edge_labels;
  Scaling node_features, edge_features;
  std::vector<double> scale, mean, per_label;  // Of the outputs; `per_label` is (outputs, labels).

  int64_t outputs() const { return scale.size(); }

  int64_t nodes_of(PyObject* graph) const {
    expect(graph && (PyObject*)Py_TYPE(graph) == graph_type);
    const int64_t n = integer(field(graph, NUM_NODES));
    expect(1 <= n && n <= most_nodes);
    return n;
  }

  void encode(PyObject* graph, Encoded& out, double* answer) const {
    encode(GraphView(graph, nodes_of(graph)), out, answer);
  }

  // `answer` gets what the host adds to the network's outputs.
  void encode(const GraphView& graph, Encoded& out, double* answer) const {
    const auto& [n, edges, labels, features, kinds, weights, positions] = graph;
    const int64_t m = edges.rows, stride = width + 1;
    out.n = n;

    std::vector<int64_t> degree(n);
    for (int64_t k = 0; k < m; k++) {
      const int64_t u = edges.whole(k, 0), v = edges.whole(k, 1);
      expect(0 <= u && u <= v && v < n);
      degree[u]++, degree[v] += u != v;
    }

    // A row for "no edge", one for each node and one for each edge; the last column marks the nodes.
    std::vector<double> rows((1 + n + m) * stride);
    const size_t label_count = per_label.size() / outputs();
    std::copy(mean.begin(), mean.end(), answer);
    for (int64_t i = 0; i < n; i++) {
      double* row = &rows[(1 + i) * stride];
      const int64_t slot = node_labels.slot(labels, i);
      row[width] = 1;
      if (width > degrees_at) row[std::min(degrees_at + degree[i], width - 1)] = 1;
      if (features_at > 1) row[1 + slot] = 1;
      node_features.apply(features, i, row + features_at);
      for (int64_t c = 0; label_count && c < outputs(); c++) answer[c] += per_label[c * label_count + slot];
    }
    for (int64_t k = 0; k < m; k++) {
      const int64_t u = edges.whole(k, 0), v = edges.whole(k, 1), slot = edge_labels.slot(kinds, k);
      double* row = &rows[(1 + n + k) * stride];
      std::fill_n(row, authors ? features_at : 1, authors ? 1 / std::sqrt(double(degree[u] * degree[v])) : 1);
      if (edge_labels.needed) row[edge_labels_at + slot] = 1;
      edge_features.apply(weights, k, row + edge_features_at);
      for (int64_t c = 0; u == v && c < width; c++) rows[(1 + u) * stride + c] += std::exchange(row[c], 0);
    }

    const std::vector<int32_t> row_of = tabulate(rows, out);
    out.index.assign(n * n, row_of[0]);
    for (int64_t k = 0; k < m; k++) {
      const int64_t u = edges.whole(k, 0), v = edges.whole(k, 1);
      out.index[u * n + v] = out.index[v * n + u] = row_of[1 + n + k];
    }
    for (int64_t i = 0; i < n; i++) out.index[i * n + i] = row_of[1 + i];
    measure(positions, out);
  }

  // Adds the network's outputs for `count` graphs to their answers, and says whether all are finite.
  bool finish(const float* raw, int64_t count, double* answers) const {
    bool finite = true;
    for (int64_t k = 0; k < count; k++)
      for (double factor : scale) finite &= std::isfinite(*answers++ += *raw++ * factor);
    return finite;
  }

 private:
  // The distinct rows, in the order of their bytes, go to the table. Returns each row's place there.
  std::vector<int32_t> tabulate(const std::vector<double>& rows, Encoded& out) const {
    const int64_t stride = width + 1, count = rows.size() / stride;
    auto bytes = [&](int32_t k) { return std::string_view((const char*)&rows[k * stride], 8 * stride); };
    std::vector<int32_t> first(count), distinct, slots(2 * count, -1), place(count);
    for (int32_t k = 0; k < count; k++) {
      size_t at = std::hash<std::string_view>()(bytes(k)) % slots.size();
      while (slots[at] >= 0 && bytes(slots[at]) != bytes(k)) at = (at + 1) % slots.size();
      if (slots[at] < 0) distinct.push_back(slots[at] = k);
      first[k] = slots[at];
    }
    std::sort(distinct.begin(), distinct.end(), [&](int32_t a, int32_t b) { return bytes(a) < bytes(b); });
    out.rows = distinct.size();
    out.table.resize(out.rows * width);
    for (int32_t k = 0; k < out.rows; k++) {
      std::copy_n(&rows[distinct[k] * stride], width, &out.table[k * width]);
      place[distinct[k]] = k;
    }
    for (int32_t& k : first) k = place[k];
    return first;
  }

  void measure(const Array& positions, Encoded& out) const {
    expect(bool(positions) == distances);
    const int64_t n = distances ? out.n : 0, axes = positions.columns;
    std::vector<double> at(n * axes);
    for (int64_t k = 0; k < n * axes; k++) at[k] = positions.real(k / axes, k % axes);
    out.distance.assign(n * n, 0);
    for (int64_t i = 0; i < n; i++)
      for (int64_t j = 0; j < i; j++) {
        double sum = 0;
        for (int64_t c = 0; c < axes; c++) sum += std::pow(at[i * axes + c] - at[j * axes + c], 2);
        out.distance[i * n + j] = out.distance[j * n + i] = std::sqrt(sum);
      }
  }
};

inline const Encoder& encoder_of(PyObject* capsule) {
  const auto* encoder = static_cast<Encoder*>(PyCapsule_GetPointer(capsule, nullptr));
  expect(encoder);
  return *encoder;
}
