// Runs a program's calls on each item, at the item's own size.
#pragma once
#include "attention.h"
#include "checks.h"
#include "linear.h"
#include "product.h"
#include "rows.h"

// One item's working memory.
class Workspace {
 public:
  Workspace(int64_t registers, const std::vector<Weights>& layers, bool matrix_unit)
      : registers(registers), layers(layers), matrix_unit(matrix_unit) {}

  // Answers one item, and returns the multiply-adds that it took.
  int64_t answer(const std::vector<Call>& calls, const Job& job, Workers workers) {
    const auto* sizes = static_cast<const int32_t*>(job.inputs[0].data);
    colours.forget(), lengths.assign(sizes, sizes + job.inputs[0].rows), written = multiply_adds = 0;
    for (size_t k = 0; k < calls.size(); k++) {
      if (k % 32 == 31) workers.watch->check();  // A long call also checks as it goes.
      Rows& out = registers[calls[k].out];
      out.borrow(nullptr, 0, 0);
      perform(calls[k], job, out, workers);
      if (!out.data) out.shape(0, 0);
      if (!out.width && calls[k].kind != GROUP) measure_reach(out);
    }
    sound(written == job.size, "results");
    return multiply_adds;
  }

  size_t bytes() const {
    size_t total = colours.bytes() + messages.bytes() + product.bytes();
    for (const Rows& rows : registers) total += rows.buffer.bytes();
    return total;
  }

 private:
  std::vector<Rows> registers;
  const std::vector<Weights>& layers;
  const bool matrix_unit;
  std::vector<Block> blocks;
  Product product;
  ColourTables colours;
  MaxProduct messages;
  std::vector<int32_t> lengths;  // The item's sizes, and then the classes of each round so far.
  int64_t written = 0, multiply_adds = 0;

  void perform(const Call& s, const Job& job, Rows& out, Workers workers) {
    const Operands operands(s, registers);
    const Sizes sizes{{lengths.data(), int64_t(lengths.size())}};
    sound(operands.fit(job, sizes, layers), "calls");
    const Source a = operands.source(0), b = operands.source(1), c = operands.source(2);
    const Rows* x = operands.stored(0);
    const Table list = operands.list();
    const int64_t n = s.axes.empty() ? 0 : sizes(s.axes.back());
    const auto by_rows = [&](int64_t rows, const auto& make) {
      out.shape(rows, s.width);
      workers.for_rows(rows, 8. * rows * out.stride, make);
    };
    const auto borrow = [&](const void* values, int64_t rows) {
      rows ? out.borrow(values, rows, s.width) : out.shape(0, s.width);
    };
    switch (s.kind) {
      case INPUT: {
        const Table given = job.inputs[s.number];
        if (!s.width) return borrow(given.data, given.rows);
        return by_rows(given.rows / s.width, [&](auto... rows) {
          reshape(static_cast<const float*>(given.data), s.width, s.width, out, rows...);
        });
      }
      case CONSTANT:
        return s.width ? borrow(s.reals.data, s.reals.count) : borrow(s.wholes.data(), s.wholes.size());
      case DIAGONAL:
        return by_rows(sizes.rows(s.axes), [&](int64_t row, int64_t end) {
          for (std::fill(out[row], out[end], 0.f); row < end; row++) out[row][row % (n + 1) != 0] = 1;
        });
      case POSITION:
        return by_rows(sizes.rows(s.axes), [&](int64_t row, int64_t end) {
          for (std::fill(out[row], out[end], 0.f); row < end; row++) *out[row] = row;
        });
      case OUTPUT: {
        const int64_t width = std::max<int64_t>(1, a.width);
        sound(a.count * width <= job.size - written, "results");
        for (int64_t row = 0; row < a.count; row++, written += width) std::memcpy(job.out + written, a[row], 4 * width);
        return;
      }

      case COLOURS: {
        const int64_t count = colours.write(ColourTables::Which(s.mode), s.number, list, n, out, workers);
        const size_t place = job.inputs[0].rows + std::max<int64_t>(0, s.number);
        lengths.resize(std::max(lengths.size(), place + 1)), lengths[place] = count;
        if (!out.count) out.shape(0, out.width);
        return;
      }
      case DISTINCT:
        return distinct(a, list, out);
      case FIRST_COLOURS:
        return first_colours(list, n, out);
      case SPREAD:
        return spread(s.axes, s.wholes, sizes, out);
      case TAKE:
        for (int32_t *taken = out.list(list.rows), k = 0; k < list.rows; k++) taken[k] = x->table()[list[k]];
        return;
      case GROUP:
        out.groups = sizes.rows(s.axes), out.reach = list.rows;
        return group(list, out.groups, out);
      case INDEX:
        return positions(a, list, n, out);

      case LINEAR: {
        out.shape(x->count, s.width);
        const Weights& weights = layers[s.number];
        auto kernel = weights.precision == FP32   ? linear<FP32>
                      : weights.precision == BF16 ? linear<BF16>
                                                  : linear<INT8>;
        multiply_adds += kernel({weights, *x, out, b, c, s.relu, list}, matrix_unit, blocks, workers);
        return;
      }
      case POINTWISE: {
        const auto kernel = pointwise_kernel(s.mode, std::make_integer_sequence<int, FUNCTIONS>{});
        return by_rows(operands.source(s.number).count, [&](auto... rows) { kernel(a, b, c, s.relu, out, rows...); });
      }
      case LAYER_NORM:
        return by_rows(a.count, [&](auto... rows) { layer_norm(*x, s.reals.data, s.scalar, s.relu, out, rows...); });
      case PICK:
        return by_rows(a.count, [&](auto... rows) {
          pick(a, s.wholes.empty() ? nullptr : s.wholes.data(), s.number, out, rows...);
        });
      case JOIN:
        return by_rows(a.count, [&](auto... rows) { join(a, b, out, rows...); });
      case RESHAPE:
        if (a.width % LINE == 0 && s.width % LINE == 0) return borrow(a.data, a.count * a.width / s.width);
        return by_rows(a.count * a.width / s.width, [&](auto... rows) {
          reshape(a.data, a.width, x->stride, out, rows...);
        });
      case SCATTER:
        return by_rows(list[0] - 1, [&](auto... rows) {
          (s.mode == MAX ? scatter<true> : scatter<false>)(*x, list, s.scalar, b, c, out, rows...);
        });
      case REDUCE:
        out.shape(list.data ? list[0] - 1 : 1, s.width);
        return reduce(a, list, b, Reduction(s.mode), out, workers);
      case STANDARDISE:
        out.shape(a.count, s.width);
        return standardise(*x, b, s.scalar, s.relu, out, workers);
      case PRODUCT:
        out.shape(list.data ? list.rows : n * n, s.width), multiply_adds += out.count * n * s.width;
        product.plan(a, b, list, n, s.scalar, out);
        return product.run(workers);
      case DOT:
        out.shape(a.count, s.width), multiply_adds += a.count * a.width;
        return workers.for_rows(a.count, 8. * a.count * a.width, [&](auto... rows) { dot(a, b, out, rows...); });
      case SOFTMAX:
        out.shape(a.count, s.width);
        return workers.for_rows(list[0] - 1, 32. * a.count * out.stride,
                                [&](auto... rows) { softmax(a, list, out, rows...); });
      case MIX:
        out.shape(list[0] - 1, s.width), multiply_adds += a.count * s.width;
        return workers.for_rows(out.count, 4. * a.count * out.stride, [&](auto... rows) {
          mix(a, b, list, s.wholes.data(), c, out, rows...);
        });

      case START:
        return messages.start(job.inputs, sizes, s.wholes.data());
      case PROPAGATE:
        return messages.propagate(s.scalar, s.width, out, workers);
      case CORRECT:
        return messages.correct(*x);
      case SCORE:
        return messages.answer(out);
      default:
        return;
    }
  }
};

class Machine : public Runner {
 public:
  Machine(const Node& program, const Settings& settings) : team(settings.threads) {
    const std::vector<Node>& described = program["layers"].list();
    std::vector<int64_t> starts{0};
    for (const Node& layer : described) {
      const Weights& own = layers.emplace_back(layer);
      starts.push_back(starts.back() + own.layers * own.size());
    }
    map_at_once(words.reserve(starts.back() + 1), 4 * starts.back()), words.zeros(starts.back());
    for (size_t k = 0; k < layers.size(); k++) layers[k].lay_out(described[k], words.data() + starts[k]);
    for (const Node& call : program["calls"].list()) calls.emplace_back(call, calls.size());
    for (const Call& call : calls) sound(call.kind < START || call.kind > SCORE || settings.trusted, "calls");
    const bool low = std::any_of(layers.begin(), layers.end(), [](const Weights& w) { return w.precision != FP32; });
    matrix_unit = low && settings.matrix_unit && amx::permitted();
    registers = choose_registers(calls), batch = ITEMS_A_THREAD * team.size(), has_a_path_for_one = team.size() > 1;
  }

  // With enough items, each thread takes whole items. Otherwise they share each step. Both give the same bits.
  void run(Span<Job> jobs, Watch& watch) override {
    const Lease lease(team);
    const bool whole = jobs.size >= team.size();
    const Workers among_items{whole ? lease.team : nullptr, &watch}, within_one{whole ? nullptr : lease.team, &watch};
    among_items.for_each(jobs.size, jobs.size > 1 ? INFINITY : 0, [&](int64_t k) {
      spaces.lend([&] { return std::make_unique<Workspace>(registers, layers, matrix_unit); }, [&](Workspace& space) {
        work += space.answer(calls, jobs[k], within_one);
        return space.bytes() < LARGEST_KEPT;
      });
    });
    nanoseconds += std::chrono::nanoseconds(Watch::Clock::now() - watch.started).count();
  }

 private:
  static constexpr int ITEMS_A_THREAD = 32;  // In one run. More would save nothing, and take memory.

  Buffer<uint32_t> words;  // The weights of all layers.
  std::vector<Weights> layers;
  std::vector<Call> calls;
  int64_t registers;
  bool matrix_unit;
  Pool<Workspace> spaces;
  Team team;
};
