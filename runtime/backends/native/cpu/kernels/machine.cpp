// Runs the programs that ../program.py writes. It is loaded with ctypes.
#include "interrupts.h"  // First, as Python's header must be.

#include "decoder.h"
#include "linear.h"
#include "max_product.h"
#include "messages.h"
#include "pairs.h"

namespace {

// These two are declared in program.py too.
enum Kind {
  LOAD, LINEAR,
  COLOUR, REFINE, PRODUCT, STANDARDISE, POOL, POOL_NODES, SPREAD,
  EDGES, OUTER, STACK, REDUCE, LAYER_NORM,
  JOIN, PROPAGATE, CORRECT, BELIEFS,
};

struct Step {
  int64_t kind, out, width;
  int64_t a, b, c;  // Registers, or -1.
  int64_t input;    // The number of the item's input that it reads; or -1, and it reads `constant`.
  int64_t mode;     // A Reduction.
  int64_t relu, flag;
  double scalar;
  const void* weights;
  Table constant;
};

struct Workspace {
  std::vector<Rows> registers;
  std::vector<Block> blocks;
  Colours colours;
  MaxProduct messages;
  int64_t multiply_adds = 0;

  const Rows* optional(int64_t k) const { return k < 0 ? nullptr : &registers[k]; }

  void perform(const Step& s, const Table* inputs, bool matrix_unit, Crew crew) {
    Rows& out = registers[s.out];
    const Rows *a = optional(s.a), *b = optional(s.b), *c = optional(s.c);
    const Table table = s.input < 0 ? s.constant : inputs[s.input];
    const auto by_rows = [&](int64_t rows, const auto& make) {
      out.shape(rows, s.width);
      crew.for_rows(rows, 8. * rows * out.stride, make);
    };
    switch (s.kind) {
      case LOAD:
        return by_rows(table.rows, [&](int64_t row, int64_t end) {
          std::fill(out[row], out[end], 0.f);
          for (; row < end; row++)
            std::copy_n(static_cast<const float*>(table.data) + row * s.width, s.width, out[row]);
        });
      case LINEAR: {
        out.shape(a->count, s.width);
        const Weights& weights = *static_cast<const Weights*>(s.weights);
        const Addend carried(b, s.flag ? colours.parent.data() : nullptr);
        auto kernel = weights.precision == FP32   ? linear<FP32>
                      : weights.precision == BF16 ? linear<BF16>
                                                  : linear<INT8>;
        multiply_adds += kernel({weights, *a, out, carried, c, bool(s.relu), table}, matrix_unit, blocks, crew);
        return;
      }

      case COLOUR:
        return colours.start(static_cast<const int32_t*>(table.data), table.rows);
      case REFINE:
        return colours.refine([&](auto... job) { crew.for_each(job...); });
      case PRODUCT:
        out.shape(colours.classes.size(), s.width);
        multiply_adds += out.count * colours.n * s.width;
        return product(colours, *a, *b, s.scalar, out, crew);
      case STANDARDISE:
        out.shape(a->count, s.width);
        return standardise(colours, *a, s.scalar, s.relu, out, crew);
      case POOL:
        out.shape(1, s.width);
        return pool(colours, *a, s.flag, Reduction(s.mode), s.scalar, out, crew);
      case POOL_NODES:
        out.shape(colours.n, s.width);
        return pool_nodes(colours, *a, s.flag, Reduction(s.mode), s.scalar, out, crew);
      case SPREAD:
        out.shape(colours.n * colours.n, s.width);
        return spread(colours, *a, s.flag, out, crew);

      case EDGES:
        return by_rows(table.rows, [&](auto... rows) { edges(*a, *b, table, s.relu, out, rows...); });
      case OUTER:
        return by_rows(b->count, [&](auto... rows) { outer(*a, *b, out, rows...); });
      case STACK:
        out.shape(a->count + b->count, s.width);
        std::copy((*b)[0], (*b)[b->count], std::copy((*a)[0], (*a)[a->count], out[0]));
        return;
      case REDUCE:
        return by_rows(table[0] - 1, [&](auto... rows) {
          (s.mode == MAX ? reduce<true> : reduce<false>)(*a, table, s.scalar, b, c, out, rows...);
        });
      case LAYER_NORM:
        return by_rows(a->count, [&](auto... rows) {
          layer_norm(*a, static_cast<const float*>(s.weights), s.scalar, out, rows...);
        });

      case JOIN:
        return messages.start(inputs + s.input);
      case PROPAGATE:
        return messages.propagate(s.scalar, s.width, out, crew);
      case CORRECT:
        return messages.correct(*a);
      case BELIEFS:
        return messages.answer(out);
    }
  }

  size_t bytes() const {
    size_t total = colours.bytes() + messages.bytes();
    for (const Rows& rows : registers) total += rows.buffer.bytes();
    return total;
  }
};

struct Machine {
  static constexpr size_t LARGEST_KEPT = 64 << 20;  // One huge item must not hold its memory for good.

  const std::vector<Step> steps;
  const int64_t registers;
  const unsigned long main_thread;
  const bool matrix_unit;
  Team team;
  std::mutex spares_in_use;
  std::vector<std::unique_ptr<Workspace>> spares;
  std::atomic<int64_t> multiply_adds{0}, nanoseconds{0};  // In all its runs so far, for the benchmark.

  Machine(const Step* first, int64_t count, int64_t registers, int threads, unsigned long main_thread, bool matrix_unit)
      : steps(first, first + count),
        registers(registers),
        main_thread(main_thread),
        matrix_unit(matrix_unit),
        team(threads) {}

  // The answer is the last step's rows.
  void answer(const Table* inputs, float* output, Crew crew) {
    std::unique_ptr<Workspace> space;
    if (std::lock_guard lock(spares_in_use); !spares.empty()) space = std::move(spares.back()), spares.pop_back();
    if (!space) space = std::make_unique<Workspace>(), space->registers.resize(registers);
    for (size_t k = 0; k < steps.size(); k++) {
      if (k % 32 == 31) crew.watch->check();  // A long step does so itself.
      space->perform(steps[k], inputs, matrix_unit, crew);
    }
    multiply_adds += std::exchange(space->multiply_adds, 0);
    const Rows& last = space->registers[steps.back().out];
    for (int64_t row = 0; row < last.count; row++) std::copy_n(last[row], last.width, output + row * last.width);
    if (std::lock_guard lock(spares_in_use); space->bytes() < LARGEST_KEPT) spares.push_back(std::move(space));
  }

  // With items enough, each thread takes whole ones; otherwise they share each step. The bits are the same either way.
  bool answer_all(const Table* inputs, int64_t items, int64_t per_item, float* out, int64_t size, Watch& watch) try {
    const Hired hired(team);
    const bool whole = items >= team.size();
    const Crew among_items{whole ? hired.team : nullptr, &watch}, within_one{whole ? nullptr : hired.team, &watch};
    among_items.for_each(items, items > 1 ? INFINITY : 0,
                         [&](int64_t k) { answer(inputs + k * per_item, out + k * size, within_one); });
    nanoseconds += std::chrono::nanoseconds(Watch::Clock::now() - watch.started).count();
    return true;
  } catch (const std::exception&) {
    return false;
  }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int64_t vector_lanes() { return LANES; }

int64_t panel_width(int64_t precision) { return widest_panel(precision); }

// Asks the system for it, so only a machine in a lower precision should.
int64_t has_matrix_unit() { return amx::permitted(); }

void* open_machine(const void* steps, int64_t count, int64_t registers, int64_t threads, unsigned long main_thread,
                   int64_t matrix_unit) try {
  return new Machine(static_cast<const Step*>(steps), count, registers, threads, main_thread, matrix_unit);
} catch (const std::exception&) {
  return nullptr;
}

void close_machine(void* machine) { delete static_cast<Machine*>(machine); }

int64_t multiply_adds(void* machine) { return static_cast<Machine*>(machine)->multiply_adds; }

int64_t nanoseconds(void* machine) { return static_cast<Machine*>(machine)->nanoseconds; }

// It alone is called with the GIL. Returns 0 if memory ran out, or with an exception set if it was interrupted.
int64_t run_machine(void* opened, const void* inputs, int64_t items, int64_t per_item, float* out, int64_t size) {
  Machine& machine = *static_cast<Machine*>(opened);
  Watch watch(machine.main_thread);
  const bool answered = machine.answer_all(static_cast<const Table*>(inputs), items, per_item, out, size, watch);
  watch.end();
  return answered;
}
}
#pragma GCC visibility pop
