// A PPGN block's operations, forwards and backwards, for graphs whose rows are laid end to end.
// kernels.py calls it. Each part of a call is one thread's work, so no result depends on the number of threads.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

#include "linear.h"
#include "product.h"

namespace {

// As in kernels.py, which says what each reads and writes.
enum Operation { LINEAR, LINEAR_GRADIENT, PRODUCT, PRODUCT_GRADIENT, STANDARDISE, STANDARDISE_GRADIENT, SUMS, LARGEST };

struct Call {
  int64_t operation, parts, most_lanes;  // A part is a graph; or for a linear layer, some rows.
  int64_t width, outputs_width, relu;
  const int64_t *pairs, *inputs, *outputs;  // Where each graph starts in `index`, the input rows and the output rows.
  const int32_t *index, *pick;
  const float* size;
  float* values[6];
  double epsilon;
  std::atomic<int64_t> next, failed;
};

// One graph's output rows. Each stands for so many pairs.
struct Rows {
  int64_t first, end, width;
  const float* size;

  double pairs(int64_t row) const { return double(size[2 * row]) + size[2 * row + 1]; }
  bool off_diagonal(int64_t row) const { return size[2 * row] == 0; }

  template <class Act>
  void each(const Act& act) const {
    for (int64_t row = first; row < end; row++) {
      const double count = pairs(row);
#pragma GCC ivdep
      for (int64_t c = 0; c < width; c++) act(count, c, row * width + c);
    }
  }
};

// y = s (x - E x), with s = (Var x + epsilon)^-1/2.
void standardise(Rows rows, double pairs, double epsilon, const float* x, float* y, float* scale) {
  std::vector<double> sums(2 * rows.width);
  double *const mean = sums.data(), *const variance = mean + rows.width;
  rows.each([=](double count, int64_t c, int64_t at) { mean[c] += count * x[at]; });
  for (int64_t c = 0; c < rows.width; c++) mean[c] /= pairs;
  rows.each([=](double count, int64_t c, int64_t at) { variance[c] += count * (x[at] - mean[c]) * (x[at] - mean[c]); });
  for (int64_t c = 0; c < rows.width; c++) scale[c] = 1 / std::sqrt(variance[c] / pairs + epsilon);
  rows.each([=](double, int64_t c, int64_t at) { y[at] = float(x[at] - mean[c]) * scale[c]; });
}

// For a pair, dx = s (dy - E dy - y E[y dy]). A row's gradient is the sum of those of its pairs.
void standardise_gradient(Rows rows, double pairs, const float* y, const float* scale, const float* dy, float* dx) {
  std::vector<double> sums(2 * rows.width);
  double *const total = sums.data(), *const slope = total + rows.width;
  rows.each([=](double, int64_t c, int64_t at) { total[c] += dy[at], slope[c] += y[at] * dy[at]; });
  rows.each([=, share = 1 / pairs](double count, int64_t c, int64_t at) {
    dx[at] = scale[c] * float(dy[at] - count * share * (total[c] + y[at] * slope[c]));
  });
}

// These two give a row for the diagonal, and one for the other pairs.

void sums(Rows rows, const float* x, float* out) {
  std::vector<double> found(2 * rows.width);
  for (int64_t row = rows.first; row < rows.end; row++) {
    double *const own = found.data() + rows.off_diagonal(row) * rows.width, count = rows.pairs(row);
    for (int64_t c = 0; c < rows.width; c++) own[c] += count * x[row * rows.width + c];
  }
  std::copy(found.begin(), found.end(), out);
}

// The first row that has each channel's largest value, or a NaN; -1 if there is no row.
void largest(Rows rows, const float* x, int32_t* out) {
  std::vector<float> found(2 * rows.width);
  std::fill_n(out, 2 * rows.width, -1);
  for (int64_t row = rows.first; row < rows.end; row++) {
    const int64_t part = rows.off_diagonal(row) * rows.width;
#pragma GCC ivdep
    for (int64_t c = 0; c < rows.width; c++) {
      const float value = x[row * rows.width + c], best = found[part + c];
      const bool better = (out[part + c] < 0) | (value > best) | (value != value);
      found[part + c] = better ? value : best, out[part + c] = better ? int32_t(row) : out[part + c];
    }
  }
}

template <int LANES>
void linear(const Call& call, int64_t part) {
  const int64_t first = call.outputs[part], in = first * call.width, out = first * call.outputs_width;
  const Linear<LANES> layer{call.outputs[part + 1] - first, call.width, call.outputs_width, bool(call.relu)};
  float* const* const v = call.values;
  if (call.operation == LINEAR) return layer.forward(v[0] + in, v[1], v[2] + out);
  layer.backward(v[0] + in, v[1], v[2] + out, v[3] + out, v[4] + in, v[5] + part * (layer.inputs + 1) * layer.outputs);
}

template <int LANES>
void work_on(const Call& call, int64_t graph) {
  const int64_t width = call.width, pairs = call.pairs[graph + 1] - call.pairs[graph];
  const Rows rows{call.outputs[graph], call.outputs[graph + 1], width, call.size};
  float* const* const v = call.values;
  switch (call.operation) {
    case STANDARDISE: return standardise(rows, pairs, call.epsilon, v[0], v[1], v[2] + graph * width);
    case STANDARDISE_GRADIENT: return standardise_gradient(rows, pairs, v[0], v[1] + graph * width, v[2], v[3]);
    case SUMS: return sums(rows, v[0], v[1] + 2 * graph * width);
    case LARGEST: return largest(rows, v[0], reinterpret_cast<int32_t*>(v[1]) + 2 * graph * width);
    default:
      const int64_t in = call.inputs[graph] * width, out = rows.first * width;
      const int64_t inputs = call.inputs[graph + 1] - call.inputs[graph];
      Product<LANES> product(std::llround(std::sqrt(pairs)), width, call.index + call.pairs[graph], inputs,
                             call.pick + 3 * rows.first, rows.end - rows.first);
      if (call.operation == PRODUCT) product.forward(v[0] + in, v[1] + in, v[2] + out);
      else product.backward(v[0] + in, v[1] + in, v[2] + out, v[3] + in, v[4] + in);
  }
}

template <int LANES>
void work(Call& call) {
  try {
    for (int64_t part; (part = call.next++) < call.parts;)
      call.operation <= LINEAR_GRADIENT ? linear<LANES>(call, part) : work_on<LANES>(call, part);
  } catch (const std::bad_alloc&) {
    call.failed = 1;
  }
}

#ifdef __x86_64__
__attribute__((flatten, target("avx512f,avx512vl,avx512dq,avx512bw,fma"))) void avx512(Call& call) { work<16>(call); }
__attribute__((flatten, target("avx2,fma"))) void avx2(Call& call) { work<8>(call); }
#endif

}  // namespace

// Any number of threads may run it on one call.
extern "C" __attribute__((visibility("default"))) void gk_joined(Call* call) {
#ifdef __x86_64__
  if (call->most_lanes >= 16 && __builtin_cpu_supports("avx512bw")) return avx512(*call);
  if (call->most_lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2(*call);
#endif
  work<4>(*call);
}
