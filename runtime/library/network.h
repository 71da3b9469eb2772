// A task's encoder around a runner: a caller's items in, and their answers out.
#pragma once
#include <optional>

#include "tasks/factor_graphs.h"
#include "tasks/graphs.h"
#include "tasks/tensors.h"
#include "tasks/words.h"

class Network {
 public:
  // Exactly one of these encoders is set.
  std::optional<GraphEncoder> graphs;
  std::optional<FactorEncoder> factors;
  std::optional<WordEncoder> words;
  std::optional<TensorEncoder> tensors;
  std::unique_ptr<Runner> runner;

  explicit Network(const Node& task) {
    if (task["graphs"]) graphs.emplace(task["graphs"]);
    else if (task["factors"]) factors.emplace(task["factors"]);
    else if (task["words"]) words.emplace(task["words"]);
    else tensors.emplace(task["tensors"]);
  }

  gk_kind takes() const { return graphs ? GK_GRAPHS : factors ? GK_FACTOR_GRAPHS : words ? GK_WORDS : GK_TENSORS; }

  // These call `take(outputs, count)` for each item in turn. The outputs may not be finite, and `take` may change them.

  template <class Take>
  void answer(Span<gk_graph> items, const Take& take) {
    answer_each(items.size, [&](int64_t k, Encoded& out, Call& call) {
      const GraphView graph = graphs->view(items[k]);
      return graphs->encode(graph, out, call.graphs), graphs->outputs_of(graph.n);
    }, [&](const Encoded& item, Call& call) {
      call.answers.resize(item.out.size());
      graphs->finish(item.out.data(), item.out.size(), item.offsets.data(), call.answers.data());
      take(call.answers.data(), item.out.size());
    });
  }

  template <class Take>
  void answer(Span<gk_factor_graph> items, const Take& take) {
    answer_each(items.size, [&](int64_t k, Encoded& out, Call& call) {
      return factors->encode(items[k], out, call.factors), factors->outputs_of(items[k]);
    }, [&](const Encoded& item, Call&) { take(item.out.data(), item.out.size()); });
  }

  // Here `take` also gets whether the word's checks hold: 1, 0 or UNKNOWN.
  static constexpr uint8_t UNKNOWN = 2;
  template <class Take>
  void decode(const float* llr, const float* messages, int64_t count, const Take& take) {
    const int64_t bits = words->bits;
    if (!words->stops)
      return answer_each(
          count, [&](int64_t k, Encoded& out, Call&) { return words->encode(llr + k * bits, out), bits; },
          [&](const Encoded& item, Call&) { take(item.out.data(), bits, UNKNOWN); });
    sound(runner->bits == bits, "code");
    with_a_call([&](Call& call) {
      for (int64_t first = 0; first < count; first += runner->batch) {
        const int64_t size = std::min(runner->batch, count - first);
        call.llr.resize(size * bits), call.holds.assign(size, UNKNOWN);
        float* const own = call.llr.data();
        if (messages) std::copy_n(llr, bits, own);
        for (int64_t k = 0; k < size && !messages; k++)
          located("word", first + k, [&] { words->read(llr + (first + k) * bits, own + k * bits); });
        runner->decode({own, messages, own, size, call.holds.data()});
        for (int64_t k = 0; k < size; k++) take(own + k * bits, bits, call.holds[k]);
      }
    });
  }

  // Answers one item of tensors. `check(sizes)` is called before the run, and `take` gets the sizes too.
  template <class Check, class Take>
  void answer(const gk_tensor* inputs, size_t count, const Check& check, const Take& take) {
    with_a_call([&](Call& call) {
      call.places(1);
      Encoded& item = call.items[0];
      const Job job = item.job(tensors->encode(inputs, count, item));
      Watch watch;
      check(job.sizes()), runner->run({&job, 1}, watch), take(job.out, job.size, job.sizes());
    });
  }

 private:
  struct Call {
    std::vector<Encoded> items;
    std::vector<Job> jobs;
    std::vector<double> answers;
    std::vector<float> llr;
    std::vector<uint8_t> holds;
    GraphEncoder::Room graphs;
    FactorEncoder::Room factors;
    size_t used = 0, levelled = 0;  // The places that this call has filled, and the bytes that all have.

    void places(size_t count) { items.resize(std::max(items.size(), used = count)); }

    // Gives each place in a batch the room of the largest, so that the same items in another order allocate nothing.
    // Returns whether that is small enough to keep.
    bool level() {
      size_t bytes = 0;
      for (size_t k = 0; k < used; k++) bytes = items[0].grow_to(items[k]) * items.size();
      if (bytes != levelled && bytes < LARGEST_KEPT)
        for (Encoded& item : items) item.grow_to(items[0]);
      return (levelled = bytes) < LARGEST_KEPT;
    }
  };
  Pool<Call> calls;

  template <class Work>
  void with_a_call(const Work& work) {
    calls.lend([] { return std::make_unique<Call>(); }, [&](Call& call) { return work(call), call.level(); });
  }

  // `encode` returns the number of the item's outputs.
  template <class Encode, class Finish>
  void answer_each(int64_t count, const Encode& encode, const Finish& finish) {
    with_a_call([&](Call& call) {
      call.places(std::min(runner->batch, count));
      for (int64_t first = 0; first < count; first += runner->batch) {
        const int64_t size = std::min(runner->batch, count - first);
        call.jobs.clear();
        for (int64_t k = 0; k < size; k++)
          located("item", first + k,
                  [&] { call.jobs.push_back(call.items[k].job(encode(first + k, call.items[k], call))); });
        Watch watch;
        runner->run({call.jobs.data(), size}, watch);
        for (int64_t k = 0; k < size; k++) finish(call.items[k], call);
      }
    });
  }
};
