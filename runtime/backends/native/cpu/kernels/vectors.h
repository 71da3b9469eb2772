// Vectors of the widest kind that the compiler was told of, and rows of them.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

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

// Both keep a NaN, so that one anywhere in the network reaches the output, where it is refused.
inline Floats relu(Floats x) { return x < 0 ? Floats{} : x; }
inline Floats larger(Floats a, Floats b) { return (a > b) | (a != a) ? a : b; }

template <int HALF, int... K>
inline Floats add_across(Floats x, std::integer_sequence<int, K...> lanes) {
  if constexpr (HALF == 0) return x;
  else return add_across<HALF / 2>(x + Floats{x[K ^ HALF]...}, lanes);
}

// The sum of all lanes, in every lane.
inline Floats sum_of(Floats x) { return add_across<LANES / 2>(x, std::make_integer_sequence<int, LANES>{}); }

// Aligned memory that grows on demand, and does not keep its contents when it does.
template <class T>
class Buffer {
 public:
  T* reserve(size_t count) {
    if (count > capacity) {
      capacity = 0;
      memory.reset();
      memory.reset(static_cast<T*>(::operator new(count * sizeof(T), ALIGNMENT)));
      capacity = count;
    }
    return memory.get();
  }
  T* data() const { return memory.get(); }
  size_t bytes() const { return capacity * sizeof(T); }

 private:
  static constexpr std::align_val_t ALIGNMENT{4 * LINE};
  struct Free {
    void operator()(T* p) const { ::operator delete(p, ALIGNMENT); }
  };
  std::unique_ptr<T, Free> memory;
  size_t capacity = 0;
};

struct Rows {
  Buffer<float> buffer;
  int64_t count = 0, stride = 0;

  void shape(int64_t rows, int64_t width) {
    count = rows, stride = ceil_div(width, LINE) * LINE;
    buffer.reserve(count * stride);
  }
  float* operator[](int64_t row) const { return buffer.data() + row * stride; }
};

// Rows to add to a result: its own row, the row that `index` names, or one row for all.
struct Addend {
  const float* data = nullptr;
  int64_t stride = 0;
  const int32_t* index = nullptr;

  Addend(const Rows* rows, const int32_t* index = nullptr) : index(index) {
    if (rows) data = (*rows)[0], stride = rows->count == 1 ? 0 : rows->stride;
  }
  const float* operator[](int64_t row) const { return data + (index ? index[row] : row) * stride; }
};
