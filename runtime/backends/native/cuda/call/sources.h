// Packs Python's items into the kernels' input, as ../packing.py and ../decoder.py do, and turns outputs into answers.
//
// A source looks at the next batch's items with the GIL. It can then pack them, and finish answers, without it.
#pragma once
#include <deque>

#include "library/gpu/packing.h"
#include "tasks/graphs/host/graph.h"

class Graphs {
 public:
  const int64_t outputs;

  Graphs(const Encoder& encoder, const Packing& packing)
      : outputs(encoder.outputs()), encoder(encoder), packing(packing) {}

  void look_at(PyObject* items, int64_t start, int64_t end) {
    views.clear();
    for (int64_t k = start, rows = 0; k < std::min(end, start + Packing::MOST_ITEMS); k++) {
      PyObject* graph = PyList_GetItem(items, k);
      const int64_t n = encoder.nodes_of(graph);
      if ((rows += n * n) > packing.most_rows && k > start) break;
      views.emplace_back(graph, n);
    }
  }

  // Packs as many of those graphs as there is room for.
  Packed pack(int32_t* buffer, int64_t words, double* answers) {
    graphs.resize(std::max(graphs.size(), views.size())), jobs.clear();
    for (size_t k = 0; k < views.size(); k++)
      views[k].encode(encoder, graphs[k], room, answers + k * outputs), jobs.push_back(graphs[k].job(0));
    return packing.pack({jobs.data(), int64_t(jobs.size())}, buffer, words, sums);
  }

  bool finish(const float* raw, int64_t count, double* answers) const {
    return finish_all(encoder, raw, count, answers);
  }

 private:
  const Encoder& encoder;
  const Packing& packing;
  std::deque<GraphArrays> views;
  GraphEncoder::Room room;
  std::vector<Encoded> graphs;
  std::vector<Job> jobs;
  std::vector<int64_t> sums;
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
