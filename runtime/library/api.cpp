// The functions of graphkiln.h.
#include "edge.h"
#include "model.h"

namespace {

Network& serving(gk_model* model, gk_kind kind) {
  static constexpr const char* CALLS[] = {"", "gk_predict_graphs", "gk_predict_factor_graphs", "gk_decode",
                                          "gk_predict_tensors"};
  REQUIRE(model, "the model is NULL");
  REQUIRE(model->description.takes == kind, "this is a %s model; call %s", model->description.task,
          CALLS[model->description.takes]);
  if (model->failed) Verdict::refuse("see the message of gk_verify");
  return model->network;
}

template <class T>
Span<T> given(const T* items, size_t count) {
  REQUIRE((items || !count) && count <= INT32_MAX, "count is %zu, but that is too many or the items are NULL", count);
  return {items, int64_t(count)};
}

template <class T, class Size>
void require_room(Span<T> items, const Size& size, const double* outputs, size_t room) {
  size_t needed = 0;
  for (int64_t k = 0; k < items.size; k++) located("item", k, [&] { needed += size(items[k]); });
  REQUIRE(needed <= (outputs ? room : 0), "the answers have %zu values, and there is room for %zu", needed,
          outputs ? room : 0);
}

template <class T>
void require_finite(const gk_model* model, int64_t item, const T* values, int64_t count) {
  int broken = 0;
  for (int64_t k = 0; k < count; k++) broken |= !std::isfinite(values[k]);
  if (broken)
    fail(GK_CHECK_FAILED,
         "item %lld: the network gave NaN or infinity in %s; the item is far outside what it was trained on, "
         "or needs a higher precision",
         (long long)item, model->description.precision);
}

// Python's `Codec.results`. An ensemble gives its mean for each target, and then its standard deviation for each.
double* write_results(const gk_model* model, double* outputs, int64_t count, double* to) {
  for (int64_t k = 0; model->probabilities && k < count; k++) outputs[k] = 1 / (1 + std::exp(-outputs[k]));
  const int64_t members = model->members, targets = count / members;
  if (members == 1) return std::copy_n(outputs, count, to);
  for (int64_t c = 0; c < targets; c++) {
    double sum = 0, squares = 0;
    for (int64_t k = c; k < count; k += targets) sum += outputs[k];
    for (int64_t k = c; k < count; k += targets) squares += std::pow(outputs[k] - sum / members, 2);
    to[c] = sum / members, to[targets + c] = std::sqrt(squares / (members - 1));
  }
  return to + 2 * targets;
}

}  // namespace

const char* gk_error(void) { return last_error; }

int gk_open(const char* path, const gk_options* options, gk_model** model) {
  if (model) *model = nullptr;
  return status_of(path, [&] {
    REQUIRE(model, "the pointer that receives the model is NULL");
    const gk_options chosen = options ? *options : gk_options{};
    *model = new gk_model(path, chosen, chosen.verify ? Admission::ALL_CASES : Admission::FEW_CASES);
  });
}

int gk_verify(gk_model* model) {
  return status_of([&] {
    REQUIRE(model, "the model is NULL");
    if (const Parity found = model->verify(); !found.complaint.empty())
      fail(GK_CHECK_FAILED, "%s", found.complaint.c_str());
  });
}

void gk_close(gk_model* model) {
  if (model && model->owner == getpid()) delete model;  // A forked child would wait for the parent's threads for ever.
}

int gk_describe(const gk_model* model, gk_description* description) {
  return status_of([&] {
    REQUIRE(model && description, "the model or the pointer that receives its description is NULL");
    *description = model->description;
  });
}

int gk_predict_graphs(gk_model* model, const gk_graph* graphs, size_t count, double* outputs, size_t room) {
  return status_of([&] {
    Network& network = serving(model, GK_GRAPHS);
    const GraphEncoder& encoder = *network.graphs;
    require_room(given(graphs, count), [&](const gk_graph& graph) {
      return encoder.outputs_of(encoder.nodes.held(graph.num_nodes)) / encoder.outputs() * model->description.outputs;
    }, outputs, room);
    int64_t item = 0;
    network.answer(given(graphs, count), [&](double* values, int64_t size) {
      require_finite(model, item++, values, size), outputs = write_results(model, values, size, outputs);
    });
  });
}

int gk_predict_factor_graphs(gk_model* model, const gk_factor_graph* graphs, size_t count, double* outputs,
                             size_t room) {
  return status_of([&] {
    Network& network = serving(model, GK_FACTOR_GRAPHS);
    require_room(
        given(graphs, count), [&](const gk_factor_graph& graph) { return network.factors->outputs_of(graph); }, outputs,
        room);
    int64_t item = 0;
    network.answer(given(graphs, count), [&](const float* values, int64_t size) {
      require_finite(model, item++, values, size), outputs = std::copy_n(values, size, outputs);
    });
  });
}

int gk_decode(gk_model* model, const float* llr, size_t words, float* posterior, uint8_t* is_codeword) {
  return status_of([&] {
    Network& network = serving(model, GK_WORDS);
    REQUIRE(posterior || !words, "posterior is NULL");
    int64_t word = 0;
    network.decode(llr, nullptr, given(llr, words).size, [&](const float* values, int64_t bits, uint8_t holds) {
      require_finite(model, word, values, bits), posterior = std::copy_n(values, bits, posterior);
      if (is_codeword) is_codeword[word] = holds == Network::UNKNOWN ? network.words->is_codeword(values) : holds;
      word++;
    });
  });
}

int gk_predict_tensors(gk_model* model, const gk_tensor* inputs, size_t num_inputs, gk_tensor* outputs,
                       size_t num_outputs) {
  return status_of([&] {
    Network& network = serving(model, GK_TENSORS);
    const std::vector<Leaf>& leaves = network.tensors->outputs;
    REQUIRE(inputs && outputs, "the inputs or the outputs are NULL");
    REQUIRE(num_outputs == leaves.size(), "the module gives %zu tensors, not %zu", leaves.size(), num_outputs);
    network.answer(inputs, num_inputs, [&](Sizes sizes) {
      for (size_t k = 0; k < num_outputs; k++) leaves[k].set_shape(sizes, outputs[k]);
      for (size_t k = 0; k < num_outputs; k++) leaves[k].check_room(sizes, outputs[k]);
    }, [&](const float* values, int64_t size, Sizes sizes) {
      require_finite(model, 0, values, size);
      for (size_t k = 0; k < num_outputs; k++)
        leaves[k].write(values, sizes, outputs[k]), values += sizes.rows(leaves[k].axes);
    });
  });
}
