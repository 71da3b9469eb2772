// Items into the kernels' input, as ../packing.py and ../decoder.py write it; and the kernels' outputs into answers.
//
// A source looks at the next batch's items with the GIL. It can then pack them, and finish answers, without it.
#pragma once
#include <deque>
#include <utility>

#include "encoder.h"

struct Packed {
  int64_t items = 0, rows = 0, words = 0;
};

class Graphs {
 public:
  const int64_t outputs;

  // `described` is from `for_graphs`.
  Graphs(const Encoder& encoder, int64_t most_rows, const int64_t* described)
      : outputs(encoder.outputs()), encoder(encoder), most_rows(most_rows), slots(described[0]), inputs(described[1]),
        pairs(described[2]), table(described[3]), powers(described + 4), kinds(powers + 3 * slots) {}

  void look_at(PyObject* items, int64_t start, int64_t end) {
    views.clear();
    for (int64_t k = start, rows = 0; k < std::min(end, start + MOST_ITEMS); k++) {
      PyObject* graph = PyList_GetItem(items, k);
      const int64_t n = encoder.nodes_of(graph);
      if ((rows += n * n) > most_rows && k > start) break;
      views.emplace_back(graph, n);
    }
  }

  // As many of them as there is room for.
  Packed pack(int32_t* buffer, int64_t room, double* answers) {
    const int64_t header = HEADER + slots + inputs, record = 1 + 2 * slots;
    Packed packed{0, 0, header};
    int64_t bands = 0;
    graphs.resize(std::max(graphs.size(), views.size())), sums.assign(slots + inputs, 0);
    for (const GraphView& view : views) {
      Encoded& graph = graphs[packed.items];
      encoder.encode(view, graph, answers + packed.items * outputs);
      const int64_t own_bands = pairs < 0 ? 0 : (graph.n + BAND - 1) / BAND;
      int64_t rows = 0, words = packed.words + BAND_WORDS * own_bands + record;
      for (int64_t k = 0; k < slots; k++) rows = std::max(rows, sums[k] + rows_of(graph, k));
      for (int64_t k = 0; k < inputs; k++) words += size_of(graph, k);
      if (words > room || (packed.items && rows > most_rows)) break;
      for (int64_t k = 0; k < slots + inputs; k++) sums[k] += k < slots ? rows_of(graph, k) : size_of(graph, k - slots);
      packed = {packed.items + 1, rows, words}, bands += own_bands;
    }
    expect(packed.items);

    // From here on the sums are each slot's next row, and each input's next word.
    auto write = [&](int64_t& at, auto... values) { ((buffer[at++] = int32_t(values)), ...); };
    int64_t header_at = HEADER, bands_at = header;
    for (int64_t k = 0; k < slots; k++) write(header_at, std::exchange(sums[k], 0));
    for (int64_t k = slots; k < slots + inputs; k++)
      write(header_at, bands_at), bands_at += std::exchange(sums[k], bands_at);
    int64_t records_at = bands_at + BAND_WORDS * bands;
    std::fill_n(buffer, HEADER, 0);
    write(header_at = 0, packed.items, bands, bands_at, records_at);
    for (int64_t item = 0; item < packed.items; item++) {
      const Encoded& graph = graphs[item];
      for (int64_t k = 0; k < inputs; k++) {
        int32_t* to = buffer + sums[slots + k];
        if (kinds[k] == INDEX)
          std::transform(graph.index.begin(), graph.index.end(), to,
                         [first = int32_t(sums[table])](int32_t row) { return first + row; });
        else
          std::memcpy(to, (kinds[k] == TABLE ? graph.table : graph.distance).data(), 4 * size_of(graph, k));
        sums[slots + k] += size_of(graph, k);
      }
      for (int64_t i = 0; pairs >= 0 && i < graph.n; i += BAND) write(bands_at, graph.n, sums[pairs], i);
      write(records_at, 0);
      for (int64_t k = 0; k < slots; k++) write(records_at, rows_of(graph, k), sums[k]), sums[k] += rows_of(graph, k);
    }
    return packed;
  }

  bool finish(const float* raw, int64_t count, double* answers) const { return encoder.finish(raw, count, answers); }

 private:
  static constexpr int64_t HEADER = 64, BAND = 4, BAND_WORDS = 3, MOST_ITEMS = 256;
  enum { TABLE, INDEX };
  const Encoder& encoder;
  const int64_t most_rows, slots, inputs, pairs, table;
  const int64_t *const powers, *const kinds;
  std::vector<int64_t> sums;
  std::deque<GraphView> views;
  std::vector<Encoded> graphs;

  int64_t rows_of(const Encoded& graph, int64_t slot) const {
    int64_t rows = powers[3 * slot];
    for (int64_t k = 0; k < powers[3 * slot + 1]; k++) rows *= graph.n;
    for (int64_t k = 0; k < powers[3 * slot + 2]; k++) rows *= graph.rows;
    return rows;
  }
  int64_t size_of(const Encoded& graph, int64_t input) const {
    return kinds[input] == TABLE ? graph.table.size() : graph.n * graph.n;
  }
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
