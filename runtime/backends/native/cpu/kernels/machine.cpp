// Makes the calls that ../calls.py lists. It is loaded with ctypes.
#include "interrupts.h"  // First, as Python's header must be.

#include "attention.h"
#include "decoder.h"
#include "indices.h"
#include "linear.h"
#include "max_product.h"
#include "pointwise.h"
#include "product.h"
#include "reductions.h"
#include "rows.h"

namespace {

// These two are declared in calls.py and machine.py too.
enum Kind {
  INPUT, CONSTANT, DIAGONAL, POSITION, OUTPUT,
  COLOURS, DISTINCT, FIRST_COLOURS, SPREAD, TAKE, GROUP, INDEX,
  LINEAR, POINTWISE, LAYER_NORM, PICK, JOIN, RESHAPE, SCATTER, REDUCE, STANDARDISE, PRODUCT, DOT, SOFTMAX, MIX,
  START, PROPAGATE, CORRECT, SCORE,
};

struct Call {
  int64_t kind, out, width;
  int64_t values[3], indices[3], list;  // Registers, or -1. A value is read through its index.
  int64_t mode, number, relu;
  double scalar;
  const void* data;
};

struct Workspace {
  std::vector<Rows> registers;
  std::vector<Block> blocks;
  ColourTables colours;
  MaxProduct messages;
  std::vector<int32_t> lengths;  // The item's sizes, and then the classes of each round so far.
  float* output = nullptr;
  int64_t multiply_adds = 0;

  const Rows* optional(int64_t k) const { return k < 0 ? nullptr : &registers[k]; }

  void perform(const Call& s, const Table* inputs, bool matrix_unit, Workers workers) {
    Rows& out = registers[s.out];
    const auto source = [&](int k) { return Source(optional(s.values[k]), optional(s.indices[k])); };
    const Source a = source(0), b = source(1), c = source(2);
    const Rows* x = optional(s.values[0]);
    const Table list = s.list < 0 ? Table{} : registers[s.list].table();
    const Sizes sizes{{lengths.data(), int64_t(lengths.size())}};
    const auto* numbers = static_cast<const int64_t*>(s.data);
    const auto by_rows = [&](int64_t rows, const auto& make) {
      out.shape(rows, s.width);
      workers.for_rows(rows, 8. * rows * out.stride, make);
    };
    switch (s.kind) {
      case INPUT: {
        const auto [values, rows] = inputs[s.number];
        if (!s.width) return out.borrow(values, rows, 0);
        return by_rows(rows, [&, values = static_cast<const float*>(values)](auto... rows) {
          reshape(values, s.width, s.width, out, rows...);
        });
      }
      case CONSTANT:
        return out.borrow(s.data, s.number, s.width);
      case DIAGONAL:
        return by_rows(sizes.rows(numbers), [&, n = sizes(numbers[1])](int64_t row, int64_t end) {
          for (std::fill(out[row], out[end], 0.f); row < end; row++) out[row][row % (n + 1) != 0] = 1;
        });
      case POSITION:
        return by_rows(sizes.rows(numbers), [&](int64_t row, int64_t end) {
          for (std::fill(out[row], out[end], 0.f); row < end; row++) *out[row] = row;
        });
      case OUTPUT:
        for (int64_t row = 0; row < a.count; row++) output = std::copy_n(a[row], a.width, output);
        return;

      case COLOURS: {
        const int64_t count = colours.write(ColourTables::Which(s.mode), s.number, list, sizes(numbers[1]), out, workers);
        const size_t place = inputs[0].rows + std::max<int64_t>(0, s.number);
        lengths.resize(std::max(lengths.size(), place + 1)), lengths[place] = count;
        return;
      }
      case DISTINCT:
        return distinct(a, list, out);
      case FIRST_COLOURS:
        return first_colours(list, sizes(numbers[1]), out);
      case SPREAD:
        return spread(numbers, sizes, out);
      case TAKE:
        for (int32_t *taken = out.list(list.rows), k = 0; k < list.rows; k++) taken[k] = x->table()[list[k]];
        return;
      case GROUP:
        return group(list, sizes.rows(numbers), out);
      case INDEX:
        sizes.rows(numbers);  // It throws if they are too many.
        return positions(a, list, sizes(numbers[numbers[0]]), out);

      case LINEAR: {
        out.shape(x->count, s.width);
        const Weights& weights = *static_cast<const Weights*>(s.data);
        auto kernel = weights.precision == FP32   ? linear<FP32>
                      : weights.precision == BF16 ? linear<BF16>
                                                  : linear<INT8>;
        multiply_adds += kernel({weights, *x, out, b, c, bool(s.relu), list}, matrix_unit, blocks, workers);
        return;
      }
      case POINTWISE: {
        const auto kernel = pointwise_kernel(s.mode, std::make_integer_sequence<int, FUNCTIONS>{});
        return by_rows(source(s.number).count, [&](auto... rows) { kernel(a, b, c, s.relu, out, rows...); });
      }
      case LAYER_NORM:
        return by_rows(a.count, [&](auto... rows) {
          layer_norm(*x, static_cast<const float*>(s.data), s.scalar, s.relu, out, rows...);
        });
      case PICK:
        return by_rows(a.count, [&](auto... rows) {
          pick(a, static_cast<const int32_t*>(s.data), s.number, out, rows...);
        });
      case JOIN:
        return by_rows(a.count, [&](auto... rows) { join(a, b, out, rows...); });
      case RESHAPE:
        if (s.mode) return out.borrow(a.data, a.count * a.width / s.width, s.width);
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
      case PRODUCT: {
        const int64_t n = sizes(numbers[1]);
        out.shape(list.data ? list.rows : n * n, s.width);
        multiply_adds += out.count * n * s.width;
        return Product(a, b, list, n, s.scalar, out).run(workers);
      }
      case DOT:
        out.shape(a.count, s.width), multiply_adds += a.count * a.width;
        return workers.for_rows(a.count, 8. * a.count * a.width, [&](auto... rows) { dot(a, b, out, rows...); });
      case SOFTMAX:
        out.shape(a.count, s.width);
        return workers.for_rows(list[0] - 1, 32. * a.count * out.stride, [&](auto... rows) { softmax(a, list, out, rows...); });
      case MIX:
        out.shape(list[0] - 1, s.width), multiply_adds += a.count * s.width;
        return workers.for_rows(out.count, 4. * a.count * out.stride, [&](auto... rows) {
          mix(a, b, list, static_cast<const int32_t*>(s.data), c, out, rows...);
        });

      case START:
        return messages.start(inputs, sizes, numbers);
      case PROPAGATE:
        return messages.propagate(s.scalar, s.width, out, workers);
      case CORRECT:
        return messages.correct(*x);
      case SCORE:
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

  const std::vector<Call> calls;
  const int64_t registers;
  const unsigned long main_thread;
  const bool matrix_unit;
  Team team;
  std::mutex spares_in_use;
  std::vector<std::unique_ptr<Workspace>> spares;
  std::atomic<int64_t> multiply_adds{0}, nanoseconds{0};  // In all its runs so far, for the benchmark.

  Machine(const Call* first, int64_t count, int64_t registers, int threads, unsigned long main_thread, bool matrix_unit)
      : calls(first, first + count),
        registers(registers),
        main_thread(main_thread),
        matrix_unit(matrix_unit),
        team(threads) {}

  // The first input is the item's sizes.
  void answer(const Table* inputs, float* output, Workers workers) {
    std::unique_ptr<Workspace> space;
    if (std::lock_guard lock(spares_in_use); !spares.empty()) space = std::move(spares.back()), spares.pop_back();
    if (!space) space = std::make_unique<Workspace>(), space->registers.resize(registers);
    const auto* sizes = static_cast<const int32_t*>(inputs[0].data);
    space->colours.forget(), space->lengths.assign(sizes, sizes + inputs[0].rows), space->output = output;
    for (size_t k = 0; k < calls.size(); k++) {
      if (k % 32 == 31) workers.watch->check();  // A long call does so itself.
      space->perform(calls[k], inputs, matrix_unit, workers);
    }
    multiply_adds += std::exchange(space->multiply_adds, 0);
    if (std::lock_guard lock(spares_in_use); space->bytes() < LARGEST_KEPT) spares.push_back(std::move(space));
  }

  // With items enough, each thread takes whole ones; otherwise they share each step. The bits are the same either way.
  bool answer_all(const Table* inputs, int64_t items, int64_t per_item, float* out, int64_t size, Watch& watch) try {
    const Lease lease(team);
    const bool whole = items >= team.size();
    const Workers among_items{whole ? lease.team : nullptr, &watch}, within_one{whole ? nullptr : lease.team, &watch};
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

void* open_machine(const void* calls, int64_t count, int64_t registers, int64_t threads, unsigned long main_thread,
                   int64_t matrix_unit) try {
  return new Machine(static_cast<const Call*>(calls), count, registers, threads, main_thread, matrix_unit);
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
