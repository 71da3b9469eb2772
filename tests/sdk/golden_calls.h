// A packed file's own golden items, as calls of graphkiln.h. So one test program serves every kind of model.
#pragma once
#include "library/file.h"
#include "library/stored_items.h"

class GoldenCalls {
 public:
  // Room for any answer of the tests' small models. Values that the call does not write stay as they are.
  struct Answer {
    static constexpr size_t ROOM = 1 << 13, TENSORS = 8;
    std::vector<double> values = std::vector<double>(ROOM);
  };

  GoldenCalls(const char* path, const gk_model* model) : file(path), golden(file.root["golden"].array<char>()) {
    gk_describe(model, &about);
    for (const Node& each : golden.root["cases"].list()) {
      const Node& item = each["item"];
      if (about.takes == GK_GRAPHS) graphs.push_back(stored.graph(item));
      if (about.takes == GK_FACTOR_GRAPHS) factor_graphs.push_back(stored.factor_graph(item));
      if (about.takes == GK_WORDS)
        for (const float llr : item["llr"].array<float>(about.outputs)) words.push_back(llr);
      if (about.takes == GK_TENSORS) tensors.push_back(stored.tensors(item));
      count++;
    }
  }

  size_t count = 0;

  // Of so many items from the first on; of tensors, one.
  int call(gk_model* model, size_t first, size_t items, Answer& answer) const {
    double* const out = answer.values.data();
    items = std::min(items, count - first);
    if (about.takes == GK_GRAPHS) return gk_predict_graphs(model, &graphs[first], items, out, Answer::ROOM);
    if (about.takes == GK_FACTOR_GRAPHS)
      return gk_predict_factor_graphs(model, &factor_graphs[first], items, out, Answer::ROOM);
    if (about.takes == GK_WORDS) {
      if (items * about.outputs > Answer::ROOM) return GK_BAD_INPUT;
      auto* flags = reinterpret_cast<uint8_t*>(out + Answer::ROOM / 2);
      return gk_decode(model, &words[first * about.outputs], items, reinterpret_cast<float*>(out), flags);
    }
    gk_tensor outputs[Answer::TENSORS];
    constexpr size_t EACH = Answer::ROOM / Answer::TENSORS;
    for (size_t k = 0; k < Answer::TENSORS; k++) outputs[k] = {out + k * EACH, GK_FLOAT32, 0, {}, 2 * EACH};
    return gk_predict_tensors(model, tensors[first].data(), tensors[first].size(), outputs,
                              std::min(about.outputs, Answer::TENSORS));
  }

 private:
  const PackedFile file;
  const Document golden;
  gk_description about;
  StoredItems stored;
  std::vector<gk_graph> graphs;
  std::vector<gk_factor_graph> factor_graphs;
  std::vector<float> words;
  std::vector<std::vector<gk_tensor>> tensors;
};
