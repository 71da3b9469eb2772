// native-cuda. A run is one CUDA graph: a copy in, and the kernels, which write to the host.
#pragma once
#include <numeric>

#include "driver.h"
#include "library/cpu.h"
#include "plans.h"

class Gpu : public Runner {
 public:
  Gpu(const cuda::Driver& found, Plans given, const Node& own)
      : plans(std::move(given)), context(found), driver(context.driver), lane(context) {
    batch = plans.batch, bits = plans.bits, edges = plans.entry_of.size();
    if (!plans.grouped.empty()) indices = kernels_named(nullptr).open(own["indices"], {});
    const cuda::Context::Current current(context);
    const Span<char> values = own["weights"].array<char>();
    driver.upload(weights = lane.allocate(values.size), values.data, values.size, lane.stream);
    driver.synchronise(lane.stream);
    for (const Kernel& kernel : plans.kernels) {
      driver.get_function(&functions.emplace_back(), lane.load(kernel.code.c_str()), kernel.name.c_str());
      driver.set_attribute(functions.back(), cuda::MOST_SHARED_BYTES, kernel.shared_bytes);
    }
  }

  void run(Span<Job> jobs, Watch& watch) override {
    sound(bool(plans.packing), "task");
    with_a_worker([&](Worker& worker) {
      const Job* next = indices ? with_groups(jobs, worker, watch) : jobs.data;
      for (int64_t left = jobs.size; left;) {
        const Packed packed = plans.packing->pack({next, left}, worker.packed, plans.words, worker.sums);
        worker.sums = launch(worker, packed).starts;
        for (const Job* end = next + packed.items; next < end; next++, left--) unpack(worker, *next);
      }
    });
  }

  // As runtime/backends/native/cuda/decoder.py packs them.
  void decode(const Received& words) override {
    with_a_worker([&](Worker& worker) {
      float* const reals = reinterpret_cast<float*>(worker.packed + 4);
      for (int64_t first = 0, count; first < words.count; first += count) {
        count = words.messages ? 1 : std::min(batch, words.count - first);
        worker.packed[0] = count, worker.packed[1] = bool(words.messages);
        std::copy_n(words.llr + first * bits, count * bits, reals);
        const int64_t more = words.messages ? plans.entries : 0;
        std::fill_n(reals + bits, more, 0.f);
        for (int64_t e = 0; more && e < edges; e++) reals[bits + plans.entry_of[e]] = words.messages[first * edges + e];
        launch(worker, {count, 0, 4 + count * bits + more});
        std::copy_n(worker.output, count * bits, words.out + first * bits);
      }
    });
  }

 private:
  // All that one call needs.
  struct Worker {
    cuda::Lane lane;
    int32_t* packed;
    const float* output;
    cuda::Address input, scratch = 0;
    int64_t room = 0;
    std::map<const Plan*, cuda::Handle> graphs;
    std::vector<int64_t> sums;
    std::vector<std::vector<int32_t>> lists;
    std::vector<Table> tables;
    std::vector<Job> jobs;

    Worker(const cuda::Context& context, const Plans& plans)
        : lane(context), packed(static_cast<int32_t*>(lane.pin(4 * plans.words))),
          output(static_cast<float*>(lane.pin(4 * plans.outputs))), input(lane.allocate(4 * plans.words)) {}
  };

  const Plans plans;
  const cuda::Context context;
  const cuda::Driver& driver;
  cuda::Lane lane;
  cuda::Address weights;
  std::vector<cuda::Handle> functions;
  std::unique_ptr<Runner> indices;  // Works out the index of each scatter, on the CPU.
  Pool<Worker> workers;

  template <class Work>
  void with_a_worker(const Work& work) {
    const cuda::Context::Current current(context);
    workers.lend([&] { return std::make_unique<Worker>(context, plans); },
                 [&](Worker& worker) { return work(worker), true; });
  }

  const Plan& launch(Worker& worker, const Packed& packed) const {
    const auto found = plans.by_capacity.find({packed.log_rows(), packed.items > 1});
    sound(found != plans.by_capacity.end(), "capacities");
    cuda::Handle& graph = worker.graphs[&found->second];
    if (!graph) graph = capture(worker, found->second, packed.log_rows());
    driver.launch_graph(graph, worker.lane.stream), driver.synchronise(worker.lane.stream);
    return found->second;
  }

  cuda::Handle capture(Worker& worker, const Plan& plan, int log_rows) const {
    if (plan.scratch > worker.room)  // Graphs that were captured earlier keep the memory that they have.
      worker.scratch = worker.lane.allocate(plan.scratch), worker.room = plan.scratch;
    const cuda::Address spaces[] = {worker.input, weights, worker.scratch, cuda::Address(uintptr_t(worker.output))};
    return worker.lane.capture([&] {
      driver.upload(worker.input, worker.packed, size_t{16} << log_rows, worker.lane.stream);
      for (const Launch& own : plan.launches) {
        const Kernel& kernel = plans.kernels[own.kernel];
        std::vector<uint64_t> values(
            kernel.parameters);  // The last are Triton's own, for scratch that these do not use.
        std::vector<void*> pointers;
        for (size_t k = 0; k < own.spaces.size(); k++) values[k] = spaces[own.spaces[k]] + own.offsets[k];
        for (size_t k = 0; k < own.numbers.size(); k++) std::memcpy(&values[own.spaces.size() + k], &own.numbers[k], 4);
        for (uint64_t& value : values) pointers.push_back(&value);
        const cuda::LaunchAttribute early{cuda::STARTS_EARLY, {1}};
        cuda::LaunchConfig config{{},
                                  {uint32_t(32 * own.warps), 1, 1},
                                  uint32_t(kernel.shared_bytes),
                                  worker.lane.stream,
                                  &early,
                                  kernel.chained && &own > plan.launches.data()};
        std::copy_n(own.grid.begin(), 3, config.grid);
        driver.launch(&config, functions[own.kernel], pointers.data(), nullptr);
      }
    });
  }

  // Copies out one job's results. `worker.sums` says where each result's next rows lie.
  void unpack(Worker& worker, const Job& job) const {
    int64_t done = 0;
    for (size_t k = 0; k < plans.results.size(); k++) {
      const int64_t size = job.sizes().rows(plans.results[k].axes, plans.results[k].width);
      sound(done + size <= job.size && worker.sums[k] + size <= plans.outputs, "results");
      std::copy_n(worker.output + worker.sums[k], size, job.out + done);
      done += size, worker.sums[k] += size;
    }
    sound(done == job.size, "results");
  }

  // The jobs with two more inputs for each scatter: each group's start and length, and the rows, listed by group.
  const Job* with_groups(Span<Job> jobs, Worker& worker, Watch& watch) const {
    const int64_t count = jobs[0].count + 2 * plans.grouped.size();
    worker.lists.resize(std::max<size_t>(worker.lists.size(), jobs.size)), worker.tables.resize(jobs.size * count);
    worker.jobs.clear();
    for (const Job& job : jobs) {
      const Sizes sizes = job.sizes();
      int64_t rows = 0, groups = 0;
      for (const auto& [axes, of] : plans.grouped) rows += sizes.rows(axes), groups += sizes.rows(of);
      std::vector<int32_t>& list = worker.lists[worker.jobs.size()];
      list.assign(2 * (rows + groups), 0);
      const Job own{job.inputs, job.count, reinterpret_cast<float*>(list.data()), rows};
      indices->run({&own, 1}, watch);

      Table* const first = &worker.tables[worker.jobs.size() * count];
      Table* table = std::copy_n(job.inputs, job.count, first);
      int32_t *index = list.data(), *spans = index + rows;
      for (const auto& [axes, of] : plans.grouped) {
        rows = sizes.rows(axes), groups = sizes.rows(of);
        int32_t* const members = spans + 2 * groups;
        for (int64_t row = 0; row < rows && groups; row++)
          sound(uint32_t(index[row]) < groups, "indices"), spans[2 * index[row] + 1]++;
        for (int32_t k = 0, end = 0; k < groups; k++) spans[2 * k] = end += spans[2 * k + 1];
        for (int64_t row = rows; row-- && groups;) members[--spans[2 * index[row]]] = row;
        *table++ = {spans, 2 * groups}, *table++ = {members, rows};
        index += rows, spans = members + rows;
      }
      worker.jobs.push_back({first, count, job.out, job.size});
    }
    return worker.jobs.data();
  }
};
