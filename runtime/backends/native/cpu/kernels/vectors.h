// Vectors of the widest kind that the compiler was told of, and rows of them.
#pragma once

#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#elif !defined(LANES)
#define LANES 4
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr int LINE = 16;  // The floats in a cache line. Every row is padded to whole lines, with zeros.

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t in_lines(int64_t count) { return ceil_div(count, LINE) * LINE; }

template <class V = Floats>
inline V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
inline void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Keeps the compiler from working a value out again and again inside a loop.
template <class T>
inline T in_a_register(T value) {
  asm("" : "+r"(value));
  return value;
}

inline Floats all(float x) { return x - Floats{}; }

inline Floats gather(const float* values, const int32_t* indices) {
#if LANES == 16
  return (Floats)_mm512_mask_i32gather_ps(__m512{}, 0xffff, load<__m512i>(indices), values, 4);
#else
  Floats found;
  for (int lane = 0; lane < LANES; lane++) found[lane] = values[indices[lane]];
  return found;
#endif
}

inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// These all keep a NaN in x. So a NaN anywhere in the network reaches the output, where it is refused.
#if LANES == 16  // GCC would compare and blend.
inline Floats at_least(Floats x, Floats low) { return (Floats)_mm512_maskz_max_ps(0xffff, (__m512)low, (__m512)x); }
inline Floats at_most(Floats x, float high) {
  return (Floats)_mm512_maskz_min_ps(0xffff, (__m512)all(high), (__m512)x);
}
#elif defined(__AVX2__)
inline Floats at_least(Floats x, Floats low) { return (Floats)_mm256_max_ps((__m256)low, (__m256)x); }
inline Floats at_most(Floats x, float high) { return (Floats)_mm256_min_ps((__m256)all(high), (__m256)x); }
#else
inline Floats at_least(Floats x, Floats low) { return x < low ? low : x; }
inline Floats at_most(Floats x, float high) { return x > high ? all(high) : x; }
#endif
inline Floats at_least(Floats x, float low) { return at_least(x, all(low)); }
inline Floats relu(Floats x) { return at_least(x, 0); }
inline Floats larger(Floats x, Floats y) { return (x > y) | (x != x) ? x : y; }

// Keeps the first `count` lanes. The others become 0, as the padding of a row must be.
inline Floats first_lanes(Floats x, int64_t count) {
  static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(NUMBERS) < int32_t(count) ? x : Floats{};
}

// exp(x), for x from -87 to 87: 2^n times Taylor's series of the rest.
inline Floats exp(Floats x) {
  constexpr float ROUNDS_TO_WHOLE = 12582912;
  const Floats shifted = x * 1.44269504f + ROUNDS_TO_WHOLE, n = shifted - ROUNDS_TO_WHOLE;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats y = all(1.f / 720);
  for (float c : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) y = y * r + c;
  return Floats(Words(y) + (Words(shifted) << 23));
}

template <int HALF, class Join, int... K>
inline Floats across(Floats x, const Join& join, std::integer_sequence<int, K...> lanes) {
  if constexpr (HALF == 0) return x;
  else return across<HALF / 2>(join(x, Floats{x[K ^ HALF]...}), join, lanes);
}

// All lanes joined, in every lane.
template <class Join>
inline Floats across(Floats x, const Join& join) {
  return across<LANES / 2>(x, join, std::make_integer_sequence<int, LANES>{});
}

inline Floats sum_of(Floats x) {
  return across(x, [](Floats a, Floats b) { return a + b; });
}

// Adds the two halves of each run of RUN lanes. The result has a's runs and then b's, each half as long.
template <int RUN, int... K>
inline Floats halved(Floats a, Floats b, std::integer_sequence<int, K...>) {
  const auto of_both = [&](int k) { return k < LANES ? a[k] : b[k - LANES]; };
  constexpr int HALF = RUN / 2;
  return Floats{of_both(K / HALF * RUN + K % HALF)...} + Floats{of_both(K / HALF * RUN + K % HALF + HALF)...};
}

// The sum of each run of RUN lanes, for the vectors of x in turn.
template <int RUN>
inline Floats sums_of_runs(Floats (&x)[RUN]) {
  if constexpr (RUN == 1) {
    return x[0];
  } else {
    Floats halves[RUN / 2];
    for (int k = 0; k < RUN / 2; k++)
      halves[k] = halved<RUN>(x[2 * k], x[2 * k + 1], std::make_integer_sequence<int, LANES>{});
    return sums_of_runs<RUN / 2>(halves);
  }
}

// Aligned memory that grows on demand, and does not keep its contents when it does.
template <class T>
class Buffer {
 public:
  T* reserve(size_t count) {
    if (count > capacity) {
      void* found = nullptr;
      capacity = 0, memory.reset();
      if (count > SIZE_MAX / sizeof(T) || posix_memalign(&found, 4 * LINE, count * sizeof(T))) throw std::bad_alloc();
      capacity = count, memory.reset(static_cast<T*>(found));
    }
    return memory.get();
  }
  T* zeros(size_t count) { return std::fill_n(reserve(count), count, T{}), data(); }
  T* data() const { return memory.get(); }
  size_t bytes() const { return capacity * sizeof(T); }

 private:
  struct Free {
    void operator()(T* p) const { std::free(p); }
  };
  std::unique_ptr<T, Free> memory;
  size_t capacity = 0;
};

// A thread's own working memory, which it keeps for its next task unless that is large.
template <class T>
class Scratch {
 public:
  Scratch()
      : held(kept() ? std::move(kept()) : std::make_unique<T>()) {}  // A signal's handler may run a call in a call.
  ~Scratch() {
    if (held->bytes() < 4 << 20) kept() = std::move(held);
  }
  T& operator*() const { return *held; }
  T* operator->() const { return held.get(); }

 private:
  static std::unique_ptr<T>& kept() {
    thread_local std::unique_ptr<T> own;
    return own;
  }
  std::unique_ptr<T> held;
};

// A value: rows of reals; or with a width of 0, a list of rows.
struct Rows {
  Buffer<float> buffer;
  float* data = nullptr;  // In the buffer, unless it is borrowed.
  int64_t count = 0, width = 0, stride = 0;
  int64_t reach = 0;    // For a list: its largest entry, plus 1.
  int64_t groups = -1;  // For a list that `group` made, the number of groups. `reach` then counts their rows.

  void borrow(const void* values, int64_t rows, int64_t columns) {
    data = static_cast<float*>(const_cast<void*>(values));
    count = rows, width = columns, stride = columns ? in_lines(columns) : 1;
  }
  void shape(int64_t rows, int64_t columns) {
    borrow(nullptr, rows, columns);
    if (count > INT32_MAX) throw std::bad_alloc();
    data = count ? buffer.reserve(count * stride) : buffer.zeros(stride);  // An index into no rows finds this one.
  }
  int32_t* list(int64_t rows) { return shape(rows, 0), reinterpret_cast<int32_t*>(data); }
  Table table() const { return {data, count}; }
  float* operator[](int64_t row) const { return data + row * stride; }
};

// How a kernel reads a value: row by row, or the rows that an index lists. A single row serves all rows.
struct Source {
  const float* data = nullptr;
  const int32_t* index = nullptr;
  int64_t count = 0, stored = 0, width = 0, stride = 0;

  Source(const Rows* rows, const Rows* list) {
    if (rows)
      data = rows->data, count = stored = rows->count, width = rows->width, stride = count == 1 ? 0 : rows->stride;
    if (list) index = static_cast<const int32_t*>(list->table().data), count = list->count;
    if (list && count == 1) data += *index * stride, index = nullptr, stored = 1, stride = 0;
  }
  Source from(int64_t column) const {
    Source rest = *this;
    return rest.data += data ? column : 0, rest;
  }
  const float* operator[](int64_t row) const { return data + (index ? index[row] : row) * stride; }

  // One vector of a row. A single channel is broadcast to all channels.
  Floats vector(const float* row, int64_t column) const { return width == 1 ? all(*row) : load(row + column); }
};
