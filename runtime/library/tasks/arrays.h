// What the tasks read of an item, whether it lies in a caller's structs or in NumPy's arrays.
#pragma once
#include <cfloat>
#include <cmath>
#include <string>

#include "library/items.h"

// A view of an array. A 1-D array is one column. `type` is a letter of Python's struct module, or 'w' for NumPy's
// strings, or 's' for C strings.
struct Matrix {
  const char* data = nullptr;
  int64_t rows = 0, columns = 0, item_size = 0, strides[2] = {};
  char type = 0;

  template <class T>
  static Matrix of(const T* values, char type, int64_t rows, int64_t columns = 1) {
    constexpr int64_t SIZE = sizeof(T);
    if (!values || !columns) return {};
    return {reinterpret_cast<const char*>(values), rows, columns, SIZE, {SIZE * columns, SIZE}, type};
  }
  static Matrix of(gk_rows given, int64_t rows, const char* name) {
    REQUIRE(given.width <= INT32_MAX / 8, "%s has a width of %zu; check that it is set", name, given.width);
    REQUIRE(!given.values == !given.width || !rows, "%s needs both its values and their width", name);
    return of(given.values, 'd', rows, given.width);
  }

  explicit operator bool() const { return type; }
  const char* at(int64_t row, int64_t column = 0) const { return data + row * strides[0] + column * strides[1]; }

  template <class T>
  T read(int64_t row, int64_t column = 0) const {
    T value;
    return std::memcpy(&value, at(row, column), sizeof value), value;
  }
  int64_t whole(int64_t row, int64_t column = 0) const {
    return item_size == 8 ? read<int64_t>(row, column) : read<int32_t>(row, column);
  }
  double real(int64_t row, int64_t column) const {
    return type == 'd'   ? read<double>(row, column)
           : type == 'f' ? read<float>(row, column)
                         : double(whole(row, column));
  }
  double finite(const char* name, int64_t row, int64_t column) const {
    const double x = real(row, column);
    REQUIRE(std::abs(x) <= FLT_MAX, "%s[%lld, %lld] is %g; every value must be a finite float32", name, (long long)row,
            (long long)column, x);
    return x;
  }
};

// As in runtime/tasks/scaling.py.
struct Scaling {
  const std::vector<double> mean, deviation;

  explicit Scaling(const Node& scaling)
      : mean(scaling["mean"].array<double>()), deviation(scaling["deviation"].array<double>(mean.size())) {}

  int64_t width() const { return mean.size(); }

  template <class T>
  void apply(const char* name, const Matrix& values, int64_t row, T* to) const {
    REQUIRE(width() || !values.columns, "the item has %s, which the model never saw and would drop; leave them out",
            name);
    REQUIRE(values.columns == width(), "the model takes %s of width %lld, and these have %lld", name,
            (long long)width(), (long long)values.columns);
    for (int64_t c = 0; c < width(); c++) to[c] = (values.finite(name, row, c) - mean[c]) / deviation[c] + 0.0;
  }
};

// The sizes of the items that a model was exported for.
struct Limit {
  const std::string counts;
  const int64_t least, most;

  explicit Limit(const Node& limit)
      : counts(limit["counts"].text()), least(limit["least"].whole()), most(limit["most"].whole()) {}

  int32_t held(uint64_t size) const {
    REQUIRE(size >= uint64_t(least), "the item has %llu %s, and the model needs at least %lld",
            (unsigned long long)size, counts.c_str(), (long long)least);
    REQUIRE(size <= uint64_t(most), "the item has %llu %s, and the model holds at most %lld; export it again with %s",
            (unsigned long long)size, counts.c_str(), (long long)most,
            least == most ? "examples of several sizes" : "a larger --max-nodes");
    return size;
  }
};

template <class T>
std::vector<T> each_of(const Node& list) {
  return {list.list().begin(), list.list().end()};
}

// Joins names for a message, and cuts a long list short.
inline std::string listed(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text.size() > 400 ? text.substr(0, text.rfind(", ", 400)) + " and more" : text;
}

inline std::vector<std::string> texts_of(const Node& list) {
  std::vector<std::string> found;
  for (const Node& text : list.list()) found.emplace_back(text.text());
  return found;
}
