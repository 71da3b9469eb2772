// Runs the programs that ../program.py writes. It is loaded with ctypes, and knows nothing of Python.
#include "decoder.h"
#include "linear.h"
#include "messages.h"
#include "pairs.h"

namespace {

// These three are declared in program.py too.
enum Kind { LOAD, COLOUR, REFINE, LINEAR, PRODUCT, STANDARDISE, POOL, EDGES, REDUCE, LAYER_NORM };

struct Step {
  int64_t kind, out, width;
  int64_t a, b, c;  // Registers, or -1.
  int64_t count;    // An input's number, a layer's inputs, or the rows to make.
  int64_t mode;     // A Precision or a Reduction.
  int64_t relu, flag;
  double scalar;
  const void *first, *second;  // Weights or tables.
};

struct Input {
  const void* data;
  int64_t rows;
};

struct Workspace {
  std::vector<Rows> registers;
  Colours colours;
  Operand operand;
  int64_t multiply_adds = 0;

  const Rows* optional(int64_t k) const { return k < 0 ? nullptr : &registers[k]; }

  void perform(const Step& s, const Input* inputs, Team* team) {
    if (s.kind == COLOUR) return colours.start(static_cast<const int32_t*>(inputs[s.count].data), inputs[s.count].rows);
    if (s.kind == REFINE) return colours.refine([&](auto... job) { for_each(team, job...); });
    Rows& out = registers[s.out];
    const Rows *a = optional(s.a), *b = optional(s.b), *c = optional(s.c);
    const auto *table = static_cast<const int32_t*>(s.first), *other = static_cast<const int32_t*>(s.second);
    const auto* columns = static_cast<const float*>(s.second);
    switch (s.kind) {
      case LOAD:
        out.shape(inputs[s.count].rows, s.width);
        std::fill(out[0], out[out.count], 0.f);
        for (int64_t row = 0; row < out.count; row++)
          std::copy_n(static_cast<const float*>(inputs[s.count].data) + row * s.width, s.width, out[row]);
        return;
      case LINEAR: {
        out.shape(a->count, s.width);
        multiply_adds += a->count * s.count * s.width;
        const Addend carried(b, s.flag ? colours.parent.data() : nullptr);
        const Linear layer{static_cast<const uint32_t*>(s.first), columns, s.count, carried, c, bool(s.relu)};
        auto kernel = s.mode == FP32 ? linear<FP32> : s.mode == BF16 ? linear<BF16> : linear<INT8>;
        return kernel(layer, *a, out, operand, team);
      }
      case PRODUCT:
        out.shape(colours.classes.size(), s.width);
        multiply_adds += out.count * colours.n * s.width;
        return product(colours, *a, *b, s.scalar, out, team);
      case STANDARDISE:
        out.shape(a->count, s.width);
        return standardise(colours, *a, s.scalar, s.relu, out, team);
      case POOL:
        out.shape(1, s.width);
        return pool(colours, *a, s.flag, Reduction(s.mode), s.scalar, out, team);
      case EDGES:
        out.shape(s.count, s.width);
        return edges(*a, table, *b, other, out);
      case REDUCE:
        out.shape(s.count, s.width);
        return (s.mode == MAX ? reduce<true> : reduce<false>)(*a, table, s.scalar, b, c, out);
      case LAYER_NORM:
        out.shape(a->count, s.width);
        return layer_norm(*a, s.width, columns, s.scalar, out);
    }
  }

  size_t bytes() const {
    size_t total = 0;
    for (const Rows& rows : registers) total += rows.buffer.bytes();
    return total;
  }
};

struct Machine {
  static constexpr size_t LARGEST_KEPT = 64 << 20;  // One huge item must not hold its memory for good.

  const std::vector<Step> steps;
  const int64_t registers;
  Team team;
  std::mutex team_in_use, spares_in_use;
  std::vector<std::unique_ptr<Workspace>> spares;
  std::atomic<int64_t> multiply_adds{0}, nanoseconds{0};  // In all its runs so far, for the benchmark.

  Machine(const Step* first, int64_t count, int64_t registers, int threads)
      : steps(first, first + count), registers(registers), team(threads) {}

  // The answer is the last step's rows.
  void answer(const Input* inputs, float* output, Team* helpers) {
    std::unique_ptr<Workspace> space;
    if (std::lock_guard lock(spares_in_use); !spares.empty()) space = std::move(spares.back()), spares.pop_back();
    if (!space) space = std::make_unique<Workspace>(), space->registers.resize(registers);
    for (const Step& step : steps) space->perform(step, inputs, helpers);
    multiply_adds += std::exchange(space->multiply_adds, 0);
    const Rows& last = space->registers[steps.back().out];
    const int64_t width = steps.back().width;
    for (int64_t row = 0; row < last.count; row++) std::copy_n(last[row], width, output + row * width);
    if (std::lock_guard lock(spares_in_use); space->bytes() < LARGEST_KEPT) spares.push_back(std::move(space));
  }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int64_t panel_width() { return PANEL; }

void* open_machine(const void* steps, int64_t count, int64_t registers, int64_t threads) try {
  return new Machine(static_cast<const Step*>(steps), count, registers, threads);
} catch (const std::exception&) {
  return nullptr;
}

void close_machine(void* machine) { delete static_cast<Machine*>(machine); }

int64_t multiply_adds(void* machine) { return static_cast<Machine*>(machine)->multiply_adds; }

int64_t nanoseconds(void* machine) { return static_cast<Machine*>(machine)->nanoseconds; }

// With items enough, each thread takes whole ones; otherwise they share each step. A caller that finds the
// threads busy works alone. The answers are the same bits either way. Returns 0 if memory ran out.
int64_t run_machine(void* opened, const void* inputs, int64_t items, int64_t per_item, float* out, int64_t size) try {
  Machine& machine = *static_cast<Machine*>(opened);
  const auto started = std::chrono::steady_clock::now();
  std::unique_lock lock(machine.team_in_use, std::try_to_lock);
  Team* team = lock && machine.team.size() > 1 ? &machine.team : nullptr;
  const bool whole = team && items >= team->size();
  for_each(whole ? team : nullptr, items, INFINITY, [&](int64_t k) {
    machine.answer(static_cast<const Input*>(inputs) + k * per_item, out + k * size, whole ? nullptr : team);
  });
  machine.nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - started).count();
  return 1;
} catch (const std::exception&) {
  return 0;
}
}
#pragma GCC visibility pop
