// Python's `Graph`: what its `__post_init__` does, for the usual ways to give one; and its arrays, for the encoder.
#pragma once
#include "python.h"  // First, as Python's header must be.

#include "library/tasks/graphs.h"

enum Field { NUM_NODES, EDGES, NODE_LABELS, NODE_FEATURES, EDGE_LABELS, EDGE_FEATURES, POSITIONS, FIELDS };
inline PyObject* field_names[FIELDS];

// Each extension that reads graphs calls it as it is imported.
inline bool look_up_names() try {
  const Object library(PyImport_ImportModule("numpy"));
  auto dtype = [&](const char* name) { return Py_NewRef(Object(PyObject_CallMethod(library, "dtype", "s", name))); };
  auto member = [&](const char* name) { return Py_NewRef(Object(PyObject_GetAttrString(library, name))); };
  numpy = {member("ndarray"), member("asarray"), dtype("int64"), dtype("float64")};
  const char* names[] = {"num_nodes",   "edges",         "node_labels", "node_features",
                         "edge_labels", "edge_features", "positions"};
  for (int k = 0; k < FIELDS; k++) field_names[k] = Py_NewRef(Object(PyUnicode_InternFromString(names[k])));
  return true;
} catch (const Failure&) {
  return false;
}

inline Object field(PyObject* graph, int which) { return Object(PyObject_GetAttr(graph, field_names[which])); }

inline bool is_plain_list(PyObject* value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }
inline Py_ssize_t length(PyObject* list) { return PyList_CheckExact(list) ? PyList_Size(list) : PyTuple_Size(list); }
inline PyObject* entry(PyObject* list, Py_ssize_t k) {
  return PyList_CheckExact(list) ? PyList_GetItem(list, k) : PyTuple_GetItem(list, k);
}

using Edge = std::pair<int64_t, int64_t>;

inline std::vector<Edge> listed_edges(PyObject* value, int64_t n) {
  std::vector<Edge> edges;
  auto add = [&](int64_t u, int64_t v) {
    expect(0 <= std::min(u, v) && std::max(u, v) < n);
    edges.emplace_back(std::min(u, v), std::max(u, v));
  };
  if (is_plain_list(value)) {
    edges.reserve(length(value));
    for (Py_ssize_t k = 0, count = length(value); k < count; k++) {
      PyObject* pair = entry(value, k);
      expect(is_plain_list(pair) && length(pair) == 2);
      add(integer(entry(pair, 0)), integer(entry(pair, 1)));
    }
    return edges;
  }
  const Array array(value);
  expect(array.has_integers() && array.columns == 2);
  for (int64_t k = 0; k < array.rows; k++) add(array.whole(k, 0), array.whole(k, 1));
  return edges;
}

// Row k of the value becomes row `home[k]` of the result. Rows with one home must be equal.
inline Object checked_part(PyObject* value, bool labels, const std::vector<int64_t>& home, int64_t rows) {
  const Object source(is_plain_list(value) ? PyObject_CallFunctionObjArgs(numpy.asarray, value, nullptr)
                                           : Py_NewRef(value));
  const Array array(source);
  expect(array.rows == int64_t(home.size()) && array.columns > 0 && array.item_size > 0);
  expect(array.has_integers() || (labels ? array.has_text() : array.has_reals()));
  expect(!labels || array.dimensions == 1);
  const size_t size = array.has_text() ? array.item_size : 8 * array.columns;
  std::string result(rows * size, 0), row(size, 0), seen(rows, 0);
  for (int64_t k = 0; k < array.rows; k++) {
    if (array.has_text()) {
      row.assign(array.at(k), size);
    } else if (labels) {
      const int64_t label = array.whole(k);
      std::memcpy(row.data(), &label, 8);
    } else {
      for (int64_t c = 0; c < array.columns; c++) {
        const double x = array.real(k, c);
        expect(std::abs(x) <= FLT_MAX);
        std::memcpy(&row[8 * c], &x, 8);
      }
    }
    expect(!seen[home[k]] || result.compare(home[k] * size, size, row) == 0);
    seen[home[k]] = true;
    result.replace(home[k] * size, size, row);
  }
  const Object dtype(array.has_text() ? PyObject_GetAttrString(source, "dtype")
                                      : Py_NewRef(labels ? numpy.int64 : numpy.float64));
  return frozen_array(result.data(), result.size(), dtype, rows, labels ? 0 : array.columns);
}

// The graph is changed only once all of it has been found right.
inline void normalise(PyObject* graph, int64_t most_nodes) {
  const int64_t n = integer(field(graph, NUM_NODES));
  expect(1 <= n && n <= most_nodes);
  const std::vector<Edge> listed = listed_edges(field(graph, EDGES), n);
  std::vector<Edge> edges = listed;
  std::sort(edges.begin(), edges.end());
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());

  std::vector<std::pair<int, Object>> checked;
  checked.emplace_back(EDGES, frozen_array(edges.data(), edges.size() * sizeof(Edge), numpy.int64, edges.size(), 2));
  for (int which = NODE_LABELS; which < FIELDS; which++) {
    const Object value = field(graph, which);
    if (value == Py_None) continue;
    const bool of_edges = which == EDGE_LABELS || which == EDGE_FEATURES;
    std::vector<int64_t> home(of_edges ? listed.size() : n);
    for (size_t k = 0; k < home.size(); k++)
      home[k] = of_edges ? std::lower_bound(edges.begin(), edges.end(), listed[k]) - edges.begin() : k;
    const bool labels = which == NODE_LABELS || which == EDGE_LABELS;
    checked.emplace_back(which, checked_part(value, labels, home, of_edges ? edges.size() : n));
  }
  for (const auto& [which, array] : checked) expect(PyObject_GenericSetAttr(graph, field_names[which], array) == 0);
}

struct Encoder : GraphEncoder {
  PyObject* const graph_type;  // The module that made the encoder keeps it alive.

  Encoder(PyObject* graph_type, const Node& described) : GraphEncoder(described), graph_type(graph_type) {}

  int64_t nodes_of(PyObject* graph) const {
    expect(graph && (PyObject*)Py_TYPE(graph) == graph_type);
    return nodes.held(integer(field(graph, NUM_NODES)));
  }
};

// They are found with the GIL, and can then be read without it.
class GraphArrays {
 public:
  GraphArrays(PyObject* graph, int64_t n)
      : n(n),
        edges(field(graph, EDGES)),
        labels(part(graph, NODE_LABELS, n)),
        features(part(graph, NODE_FEATURES, n)),
        kinds(part(graph, EDGE_LABELS, edges.rows)),
        weights(part(graph, EDGE_FEATURES, edges.rows)),
        positions(part(graph, POSITIONS, n)) {
    expect(edges.has_integers() && edges.columns == 2);
  }

  // `answer` gets what the host adds to the network's outputs.
  void encode(const Encoder& encoder, Encoded& out, GraphEncoder::Room& room, double* answer) const {
    encoder.encode({n, edges, labels, features, kinds, weights, positions}, out, room);
    std::copy(out.offsets.begin(), out.offsets.end(), answer);
  }

 private:
  const int64_t n;
  const Array edges, labels, features, kinds, weights, positions;

  static Array part(PyObject* graph, int which, int64_t rows) {
    const Object value = field(graph, which);
    expect(value == Py_None || PyObject_Size(value) == rows);
    return Array(value);
  }
};

// Adds the network's outputs for so many graphs to their answers, and says whether all are finite.
inline bool finish_all(const Encoder& encoder, const float* raw, int64_t count, double* answers) {
  bool finite = true;
  for (int64_t at = 0; at < count * encoder.outputs(); at += encoder.outputs())
    finite &= encoder.finish(raw + at, encoder.outputs(), answers + at, answers + at);
  return finite;
}
