// `GraphEncoding.encode` and the codec's `finish`, with the same rows in the same order.
// runtime/tasks/graphs/compiled.py describes the encoder.
#pragma once
#include <charconv>
#include <unordered_map>
#include <utility>

#include "arrays.h"

// A caller's graph. Its edges may be listed in any order, and more than once.
struct GraphView {
  int64_t n;
  Matrix edges, node_labels, node_features, edge_labels, edge_features, positions;
};

// Looks labels up by their text. An empty vocabulary accepts only the label 0, which stands for no label.
class Vocabulary {
 public:
  Vocabulary(const Node& labels, const char* owner) : owner(owner), names(texts_of(labels)) {
    for (const std::string& name : names) slots.emplace(name, &name - names.data());
  }
  Vocabulary(const Vocabulary&) = delete;

  int64_t size() const { return names.size(); }

  int64_t slot(const Matrix& labels, int64_t k) const {
    REQUIRE(labels || !size(), "the model needs %s_labels (%s), and the graph has none; add them", owner,
            listed(names).c_str());
    if (!labels) return 0;
    char room[256];
    const std::string_view label = text_of(labels, k, room);
    if (const auto found = slots.find(label); found != slots.end()) return found->second;
    REQUIRE(size() || label == "0", "the graph has %s_labels, which the model never saw and would drop; leave them out",
            owner);
    REQUIRE(!size(), "unknown %s label %.*s; the model knows %s", owner, int(std::min<size_t>(label.size(), 80)),
            label.data(), listed(names).c_str());
    return 0;
  }

 private:
  const char* const owner;
  const std::vector<std::string> names;
  std::unordered_map<std::string_view, int64_t> slots;

  static std::string_view text_of(const Matrix& labels, int64_t k, char (&room)[256]) {
    if (labels.type == 's') {
      const char* name = labels.read<const char*>(k);
      return REQUIRE(name, "the name of label %lld is NULL", (long long)k), name;
    }
    if (labels.type != 'w') return {room, size_t(std::to_chars(room, std::end(room), labels.whole(k)).ptr - room)};
    size_t size = 0, end = 0;  // From UTF-32 to UTF-8, less the zeros that pad it.
    for (int64_t at = 0; at < labels.item_size; at += 4) {
      uint32_t letter;
      std::memcpy(&letter, labels.at(k) + at, 4);
      REQUIRE(end + 4 <= sizeof room, "a label is too long");
      const int more = (letter >= 0x80) + (letter >= 0x800) + (letter >= 0x10000);
      room[end++] = more ? 0xff80 >> more | letter >> 6 * more : letter;
      for (int j = more; j--;) room[end++] = 0x80 | (letter >> 6 * j & 63);
      size = letter ? end : size;
    }
    return {room, size};
  }
};

class GraphEncoder {
 public:
  enum { TABLE, INDEX, DISTANCE, TENSORS };  // Its sizes are the table's rows and the nodes.

  struct Room {
    std::vector<double> rows, at;
    std::vector<int32_t> degree, edges, first, distinct, slots, place;
  };

  const Limit nodes;
  const int64_t axes;  // The output's node axes: 0 for a graph, 1 for nodes, 2 for pairs.
  const bool authors, distances;
  const Vocabulary node_labels, edge_labels;
  const Scaling node_features, edge_features;
  const int64_t features_at, edge_labels_at, edge_features_at, degrees_at, width;
  const std::vector<double> scale, mean, per_label;  // The outputs' scaling. `per_label` is (outputs, labels).

  explicit GraphEncoder(const Node& own)
      : nodes(own["nodes"]), axes(own["axes"].whole(0, 2)),
        authors(own["authors"].truth()), distances(own["distances"].truth()),
        node_labels(own["node_labels"], "node"), edge_labels(own["edge_labels"], "edge"),
        node_features(own["node_features"]), edge_features(own["edge_features"]),
        features_at(1 + std::max<int64_t>(node_labels.size(), !authors)),
        edge_labels_at(features_at + node_features.width()),
        edge_features_at(edge_labels_at + edge_labels.size()),
        degrees_at(edge_features_at + edge_features.width()),
        width(degrees_at + own["degrees"].whole(0, 1 << 20)),
        scale(own["scale"].array<double>()), mean(own["mean"].array<double>(scale.size())),
        per_label(own["per_label"].array<double>()) {
    const int64_t shares = outputs() * std::max<int64_t>(1, node_labels.size());
    sound(outputs() && (per_label.empty() || int64_t(per_label.size()) == shares), "targets");
    sound(nodes.least >= 1 && nodes.most < 1 << 15, "nodes");
  }

  int64_t outputs() const { return scale.size(); }
  int64_t outputs_of(int64_t n) const { return outputs() * (axes > 0 ? n : 1) * (axes > 1 ? n : 1); }

  GraphView view(const gk_graph& graph) const {
    const int64_t n = nodes.held(graph.num_nodes), m = graph.num_edges;
    REQUIRE(graph.num_edges <= INT32_MAX / 2, "num_edges is %zu; check that it is set", graph.num_edges);
    REQUIRE(graph.edges || !m, "num_edges is %zu, and edges is NULL", graph.num_edges);
    const auto labels = [](gk_labels given, int64_t rows) {
      REQUIRE(!given.numbers || !given.names, "give labels either as numbers or as names");
      return given.names ? Matrix::of(given.names, 's', rows) : Matrix::of(given.numbers, 'i', rows);
    };
    return {n, Matrix::of(graph.edges, 'i', m, 2),
            labels(graph.node_labels, n), Matrix::of(graph.node_features, n, "node_features"),
            labels(graph.edge_labels, m), Matrix::of(graph.edge_features, m, "edge_features"),
            Matrix::of(graph.positions, n, "positions")};
  }

  void encode(const GraphView& graph, Encoded& out, Room& room) const {
    out.tensors.resize(TENSORS);
    std::vector<int32_t>& index = out.tensors[INDEX].wholes;
    find_edges(graph, index, room);
    const int64_t n = graph.n, m = room.edges.size(), stride = width + 1;
    const std::vector<int32_t>& degree = room.degree;

    // A row for "no edge", one for each node and one for each edge; the last column marks the nodes.
    std::vector<double>& rows = room.rows;
    rows.assign((1 + n + m) * stride, 0);
    const size_t label_count = per_label.size() / outputs();
    out.offsets = mean;
    for (int64_t i = 0; i < n; i++) {
      double* row = &rows[(1 + i) * stride];
      const int64_t slot = node_labels.slot(graph.node_labels, i);
      row[width] = 1;
      if (width > degrees_at) row[std::min(degrees_at + degree[i], width - 1)] = 1;
      if (features_at > 1) row[1 + slot] = 1;
      node_features.apply("node_features", graph.node_features, i, row + features_at);
      for (int64_t c = 0; label_count && c < outputs(); c++) out.offsets[c] += per_label[c * label_count + slot];
    }
    for (int64_t e = 0; e < m; e++) {
      const int64_t k = room.edges[e], u = graph.edges.whole(k, 0), v = graph.edges.whole(k, 1);
      const int64_t slot = edge_labels.slot(graph.edge_labels, k);
      double* row = &rows[(1 + n + e) * stride];
      std::fill_n(row, authors ? features_at : 1, authors ? 1 / std::sqrt(double(degree[u]) * degree[v]) : 1);
      if (edge_labels.size()) row[edge_labels_at + slot] = 1;
      edge_features.apply("edge_features", graph.edge_features, k, row + edge_features_at);
      for (int64_t c = 0; u == v && c < width; c++) rows[(1 + u) * stride + c] += std::exchange(row[c], 0);
    }

    tabulate(room, out.tensors[TABLE].reals);
    std::fill(index.begin(), index.end(), room.first[0]);
    for (int64_t e = 0; e < m; e++) {
      const int64_t u = graph.edges.whole(room.edges[e], 0), v = graph.edges.whole(room.edges[e], 1);
      index[u * n + v] = index[v * n + u] = room.first[1 + n + e];
    }
    for (int64_t i = 0; i < n; i++) index[i * n + i] = room.first[1 + i];
    measure(graph, room.at, out.tensors[DISTANCE].reals);
    out.sizes.assign({int32_t(room.distinct.size()), int32_t(n)});
  }

  // Scales the raw outputs into answers. Returns whether all are finite.
  bool finish(const float* raw, int64_t count, const double* offsets, double* answers) const {
    bool finite = true;
    for (int64_t k = 0; k < count; k += outputs())
      for (int64_t c = 0; c < outputs(); c++)
        finite &= std::isfinite(answers[k + c] = offsets[c] + raw[k + c] * scale[c]);
    return finite;
  }

 private:
  // Each edge's first listing, and each node's degree.
  void find_edges(const GraphView& graph, std::vector<int32_t>& listing, Room& room) const {
    const long long n = graph.n;
    listing.assign(n * n, -1), room.degree.assign(n, 0), room.edges.clear();
    for (int64_t k = 0; k < graph.edges.rows; k++) {
      const long long u = graph.edges.whole(k, 0), v = graph.edges.whole(k, 1);
      REQUIRE(0 <= std::min(u, v) && std::max(u, v) < n,
              "the edge (%lld, %lld) is out of range; a graph of %lld nodes numbers them 0 to %lld", u, v, n, n - 1);
      int32_t& first = listing[std::min(u, v) * n + std::max(u, v)];
      if (first < 0) {
        room.edges.push_back(first = k), room.degree[u]++, room.degree[v] += u != v;
        continue;
      }
      bool same = edge_labels.slot(graph.edge_labels, k) == edge_labels.slot(graph.edge_labels, first);
      for (int64_t c = 0; c < graph.edge_features.columns; c++)
        same &=
            graph.edge_features.finite("edge_features", k, c) == graph.edge_features.finite("edge_features", first, c);
      REQUIRE(same,
              "the edge (%lld, %lld) is listed with different labels or features; graphs are undirected, so give it "
              "one value",
              u, v);
    }
  }

  // The distinct rows, in the order of their bytes, go to the table. Each row's place there goes to `first`.
  void tabulate(Room& room, std::vector<float>& table) const {
    auto& [rows, at, degree, edges, first, distinct, slots, place] = room;
    const int64_t stride = width + 1, count = rows.size() / stride;
    auto bytes = [&](int32_t k) { return std::string_view((const char*)&room.rows[k * stride], 8 * stride); };
    first.resize(count), place.resize(count), distinct.clear(), slots.assign(2 * count, -1);
    for (int32_t k = 0; k < count; k++) {
      size_t slot = std::hash<std::string_view>()(bytes(k)) % slots.size();
      while (slots[slot] >= 0 && bytes(slots[slot]) != bytes(k)) slot = (slot + 1) % slots.size();
      if (slots[slot] < 0) distinct.push_back(slots[slot] = k);
      first[k] = slots[slot];
    }
    std::sort(distinct.begin(), distinct.end(), [&](int32_t a, int32_t b) { return bytes(a) < bytes(b); });
    table.resize(distinct.size() * width);
    for (size_t k = 0; k < distinct.size(); k++) {
      std::copy_n(&rows[distinct[k] * stride], width, &table[k * width]);
      place[distinct[k]] = k;
    }
    for (int32_t& k : first) k = place[k];
  }

  void measure(const GraphView& graph, std::vector<double>& at, std::vector<float>& distance) const {
    REQUIRE(graph.positions || !distances,
            "the model needs the nodes' coordinates, and the graph has no positions; add them");
    REQUIRE(!graph.positions || distances,
            "the graph has positions, which the model never saw and would drop; leave them out");
    const int64_t n = distances ? graph.n : 0, dimensions = graph.positions.columns;
    at.resize(n * dimensions), distance.assign(n * n, 0);
    for (int64_t k = 0; k < n * dimensions; k++)
      at[k] = graph.positions.finite("positions", k / dimensions, k % dimensions);
    for (int64_t i = 0; i < n; i++)
      for (int64_t j = 0; j < i; j++) {
        double sum = 0;
        for (int64_t c = 0; c < dimensions; c++) sum += std::pow(at[i * dimensions + c] - at[j * dimensions + c], 2);
        distance[i * n + j] = distance[j * n + i] = std::sqrt(sum);
      }
  }
};
