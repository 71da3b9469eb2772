// The golden cases' items, and those that Python gives, as runtime/backends/native/packed/items.py writes them.
//
// Each becomes the struct that a caller would pass, and takes the same path.
#pragma once
#include <deque>

#include "network.h"

class StoredItems {
 public:
  using Answers = std::vector<std::vector<double>>;

  // Each item's outputs, before an ensemble's members are joined. Tensors stay as the program lays them out.
  static Answers answer(Network& network, const std::vector<const Node*>& items) {
    Answers answers;
    StoredItems own;
    const auto take = [&](const auto* values, int64_t count, auto...) { answers.emplace_back(values, values + count); };
    const auto together = [&](const auto& convert) {
      std::vector<decltype(convert(Node()))> structs;
      for (const Node* item : items) structs.push_back(convert(*item));
      network.answer(Span<decltype(convert(Node()))>{structs.data(), int64_t(structs.size())}, take);
    };
    if (network.graphs) together([&](const Node& item) { return own.graph(item); });
    else if (network.factors) together([&](const Node& item) { return own.factor_graph(item); });
    else if (network.words) decode(network, items, take);
    else
      for (const Node* item : items) {
        const std::vector<gk_tensor> inputs = tensors(*item);
        network.answer(inputs.data(), inputs.size(), [](Sizes) {}, take);
      }
    return answers;
  }

  // These point into the document, and into this object.

  gk_graph graph(const Node& item) {
    const Span<int32_t> edges = item["edges"].array<int32_t>();
    const size_t n = item["num_nodes"].whole(), m = edges.size / 2;
    return {n, m, edges.data, labels(item["node_labels"], n), labels(item["edge_labels"], m),
            rows(item["node_features"], n), rows(item["edge_features"], m), rows(item["positions"], n)};
  }

  gk_factor_graph factor_graph(const Node& item) {
    std::vector<gk_factors>& types = factors.emplace_back();
    for (const Node& own : item["factors"].list()) {
      const Span<int32_t> arities = own["arities"].array<int32_t>();
      int64_t edges = 0;
      for (const int32_t arity : arities) sound(arity > 0, "cases"), edges += arity;
      types.push_back({texts.emplace_back(own["type"].text()).c_str(), size_t(arities.size), arities.data,
                       own["variables"].array<int32_t>(edges).data, rows(own["features"], arities.size),
                       rows(own["edge_features"], edges)});
    }
    const size_t n = item["num_variables"].whole();
    return {n, types.size(), types.data(), rows(item["variable_features"], n)};
  }

  static std::vector<gk_tensor> tensors(const Node& item) {
    std::vector<gk_tensor> found;
    for (const Node& own : item.list()) {
      const std::vector<int32_t> shape = own["shape"].array<int32_t>();
      sound(shape.size() <= GK_MOST_DIMENSIONS, "cases");
      const float* values = own["values"].array<float>(Sizes{}.rows(shape)).data;
      found.push_back({const_cast<float*>(values), GK_FLOAT32, shape.size(), {}, 0});
      std::copy(shape.begin(), shape.end(), found.back().shape);
    }
    return found;
  }

 private:
  std::deque<std::string> texts;
  std::deque<std::vector<const char*>> names;
  std::deque<std::vector<gk_factors>> factors;

  static gk_rows rows(const Node& values, int64_t count) {
    const Span<double> found = values.array<double>();
    sound(count ? found.size % count == 0 : !found.size, "cases");
    return found.size ? gk_rows{found.data, size_t(found.size / count)} : gk_rows{};
  }

  gk_labels labels(const Node& given, size_t count) {
    if (!given) return {};
    std::vector<const char*>& own = names.emplace_back();
    for (const Node& name : given.list()) own.push_back(texts.emplace_back(name.text()).c_str());
    return sound(own.size() == count, "cases"), gk_labels{nullptr, own.data()};
  }

  // Plain words go together. One that has messages gets a single round from them.
  template <class Take>
  static void decode(Network& network, const std::vector<const Node*>& items, const Take& take) {
    const int64_t bits = network.words->bits;
    std::vector<float> waiting;
    const auto flush = [&] { network.decode(waiting.data(), nullptr, waiting.size() / bits, take), waiting.clear(); };
    for (const Node* item : items) {
      const Span<float> llr = (*item)["llr"].array<float>(bits);
      if (const Node& messages = (*item)["messages"])
        flush(), network.decode(llr.data, messages.array<float>(network.runner->edges).data, 1, take);
      else waiting.insert(waiting.end(), llr.begin(), llr.end());
    }
    flush();
  }
};
