// Items into the kernels' input, as ../packing.py and ../decoder.py write it; and the kernels' outputs into answers.
//
// A source looks at the next batch's items with the GIL. It can then pack them, and finish answers, without it.
#pragma once
#include <deque>

#include "encoder.h"

struct Packed {
  int64_t items = 0, rows = 0, words = 0;
};

class Graphs {
 public:
  const int64_t outputs;

  Graphs(const Encoder& encoder, int64_t most_rows)
      : outputs(encoder.outputs()), encoder(encoder), most_rows(most_rows) {}

  void look_at(PyObject* items, int64_t start, int64_t end) {
    views.clear();
    for (int64_t k = start, rows = 0; k < std::min(end, start + MOST_GRAPHS); k++) {
      PyObject* graph = PyList_GetItem(items, k);
      const int64_t n = encoder.nodes_of(graph);
      if ((rows += n * n) > most_rows && k > start) break;
      views.emplace_back(graph, n);
    }
  }

  // As many of them as there is room for.
  Packed pack(int32_t* buffer, int64_t room, double* answers) {
    Packed packed{0, 0, HEADER};
    int64_t bands = 0;
    graphs.resize(std::max(graphs.size(), views.size()));
    for (const GraphView& view : views) {
      Encoded& graph = graphs[packed.items];
      encoder.encode(view, graph, answers + packed.items * outputs);
      const int64_t own_bands = (graph.n + BAND - 1) / BAND;
      const int64_t words = graph.index.size() + graph.distance.size() + RECORD * (1 + own_bands) + graph.table.size();
      if (packed.words + words > room) break;
      packed = {packed.items + 1, packed.rows + graph.n * graph.n, packed.words + words}, bands += own_bands;
    }
    expect(packed.items);

    auto write = [&](int64_t& at, auto... values) { ((buffer[at++] = int32_t(values)), ...); };
    auto copy = [&](int64_t at, const std::vector<float>& reals) {
      if (!reals.empty()) std::memcpy(buffer + at, reals.data(), 4 * reals.size());
    };
    int64_t header_at = 0, bands_at = HEADER + (1 + encoder.distances) * packed.rows;
    int64_t graphs_at = bands_at + RECORD * bands, table_at = graphs_at + RECORD * packed.items;
    std::fill_n(buffer, HEADER, 0);
    write(header_at, packed.items, packed.rows, bands, bands_at, graphs_at);
    for (int64_t k = 0, first = 0; k < packed.items; k++) {
      const Encoded& graph = graphs[k];
      std::transform(
          graph.index.begin(), graph.index.end(), buffer + HEADER + first,
          [at = int32_t(table_at), width = int32_t(encoder.width)](int32_t row) { return at + row * width; });
      copy(HEADER + packed.rows + first, graph.distance);
      for (int64_t i = 0; i < graph.n; i += BAND) write(bands_at, graph.n, first, i);
      write(graphs_at, graph.n, first, 0);
      copy(table_at, graph.table);
      first += graph.n * graph.n, table_at += graph.table.size();
    }
    return packed;
  }

  bool finish(const float* raw, int64_t count, double* answers) const { return encoder.finish(raw, count, answers); }

 private:
  static constexpr int64_t HEADER = 64, BAND = 4, RECORD = 3, MOST_GRAPHS = 256;
  const Encoder& encoder;
  const int64_t most_rows;
  std::deque<GraphView> views;
  std::vector<Encoded> graphs;
};

class Words {
 public:
  const int64_t outputs;

  Words(PyObject* type, int64_t bits, int64_t most_words) : outputs(bits), type(type), most_words(most_words) {}

  void look_at(PyObject* items, int64_t start, int64_t end) {
    llrs.clear();
    for (int64_t k = start; k < std::min(end, start + most_words); k++) {
      PyObject* word = PyList_GetItem(items, k);
      expect(word && (PyObject*)Py_TYPE(word) == type);
      const Array& llr = llrs.emplace_back(Object(PyObject_GetAttrString(word, "_read")));
      expect(llr.has_reals() && llr.dimensions == 1 && llr.rows == outputs);
    }
  }

  Packed pack(int32_t* buffer, int64_t room, double*) const {
    const int64_t count = llrs.size(), words = HEADER + count * outputs;
    expect(words <= room);
    buffer[0] = count, buffer[1] = 0;
    auto* to = reinterpret_cast<float*>(buffer + HEADER);
    for (const Array& llr : llrs)
      for (int64_t bit = 0; bit < outputs; bit++) *to++ = llr.real(bit, 0);
    return {count, 0, words};
  }

  bool finish(const float* raw, int64_t count, double* answers) const {
    std::copy_n(raw, count * outputs, answers);
    return std::all_of(raw, raw + count * outputs, [](float x) { return std::isfinite(x); });
  }

 private:
  static constexpr int64_t HEADER = 4;
  PyObject* const type;
  const int64_t most_words;
  std::deque<Array> llrs;
};
