// A module's own tensors to and from the values of its program, as runtime/tasks/modules/leaves.py lays them out.
#pragma once
#include <limits>
#include <utility>

#include "arrays.h"

class Leaf {
 public:
  const std::string name;
  const std::vector<int32_t> axes;

  explicit Leaf(const Node& own)
      : name(own["name"].text()), axes(own["axes"].array<int32_t>()), ranks(own["ranks"].array<int32_t>()),
        bounds(own["bounds"].array<int32_t>()), least(own["least"].real()), most(own["most"].real()),
        whole(own["whole"].truth()) {
    int64_t count = 0;
    for (const int32_t rank : ranks) sound(rank >= 0, "tensors"), count += rank;
    sound(count == int64_t(axes.size()) && count <= MOST_AXES && ranks.size() <= GK_MOST_DIMENSIONS, "tensors");
    for (const int32_t axis : axes) sound(axis && (channels *= std::max(1, axis)) <= INT32_MAX, "tensors");
    sound(bounds.size() == 0 || bounds.size() == 2 || int64_t(bounds.size()) == 2 * channels, "tensors");
  }

  // Checks x's shape, and fills in any of `sizes` that are still unknown, which are -1.
  void check_shape(const gk_tensor& x, const std::vector<Limit>& limits, std::vector<int32_t>& sizes) const {
    REQUIRE(x.dimensions == axes.size() && x.dimensions <= GK_MOST_DIMENSIONS,
            "%s has %zu dimensions, and must have %zu", name.c_str(), x.dimensions, axes.size());
    for (size_t k = 0; k < axes.size(); k++) {
      const size_t named = -1 - axes[k];
      sound(axes[k] > 0 || named < sizes.size(), "tensors");
      if (axes[k] < 0 && sizes[named] < 0) sizes[named] = limits[named].held(x.shape[k]);
      const size_t wanted = axes[k] > 0 ? axes[k] : sizes[named];
      REQUIRE(x.shape[k] == wanted, "dimension %zu of %s is %zu long, and must be %zu", k, name.c_str(), x.shape[k],
              wanted);
    }
  }

  void read(const gk_tensor& x, Sizes sizes, std::vector<float>& rows) const {
    rows.resize(sizes.rows(axes));
    typed(x, rows.size(), [&](const auto* values) {
      walk(sizes, [&](int64_t k, int64_t place) {
        const double value = values[k];
        double high = most;
        if (!bounds.empty()) {  // An index past the end would find another item's row.
          const int32_t* bound = &bounds[bounds.size() > 2 ? 2 * (place % channels) : 0];
          high = sizes(bound[0]) + bound[1] - 1;
        }
        if (!(least <= value && value <= high && (!whole || value == std::floor(value)))) refuse(k, value, high);
        rows[place] = value;
      });
    });
  }

  void set_shape(Sizes sizes, gk_tensor& x) const {
    x.dimensions = ranks.size();
    for (size_t k = 0, at = 0; k < ranks.size(); k++) {
      x.shape[k] = 1;
      for (int32_t j = 0; j < ranks[k]; j++) x.shape[k] *= sizes(axes[at++]);
    }
  }

  void check_room(Sizes sizes, const gk_tensor& x) const {
    const size_t count = sizes.rows(axes);
    REQUIRE(count <= x.room, "the output %s has %zu values, and there is room for %zu", name.c_str(), count, x.room);
    typed(x, count, [&](auto* values) {
      const bool real = std::is_same_v<decltype(values), float*>;
      REQUIRE(whole || real, "the output %s holds reals; give it the type GK_FLOAT32", name.c_str());
    });
  }

  void write(const float* rows, Sizes sizes, const gk_tensor& x) const {
    typed(x, 0, [&](auto* values) {
      using T = std::remove_pointer_t<decltype(values)>;
      walk(sizes, [&](int64_t k, int64_t place) {
        const double value = whole ? std::trunc(rows[place]) : rows[place];
        REQUIRE(!whole || (std::numeric_limits<T>::lowest() <= value && value < std::numeric_limits<T>::max() + 1.0),
                "the output %s holds %g; give it a wider type", name.c_str(), value);
        values[k] = most == 1 ? rows[place] != 0 : value;
      });
    });
  }

 private:
  static constexpr int MOST_AXES = 16;
  const std::vector<int32_t> ranks;   // For each dimension, the number of axes whose product it is.
  // An index must be under an axis's length plus an offset. There is one such pair, or one for each channel.
  const std::vector<int32_t> bounds;
  const double least, most;
  const bool whole;
  int64_t channels = 1;

  [[noreturn]] void refuse(int64_t k, double value, double high) const {
    REQUIRE(whole, "value %lld of %s is %g, and must be a finite float32", (long long)k, name.c_str(), value);
    fail(GK_BAD_INPUT, "value %lld of %s is %.10g, and must be a whole number from %.0f to %.0f", (long long)k,
         name.c_str(), value, least, high);
  }

  template <class Use>
  void typed(const gk_tensor& x, size_t count, const Use& use) const {
    REQUIRE(x.data || !count, "the data of %s is NULL", name.c_str());
    int type;  // A caller in C may have put any number there.
    switch (std::memcpy(&type, &x.type, sizeof type), type) {
      case GK_FLOAT32: return use(static_cast<float*>(x.data));
      case GK_INT64: return use(static_cast<int64_t*>(x.data));
      case GK_INT32: return use(static_cast<int32_t*>(x.data));
      case GK_UINT8: return use(static_cast<uint8_t*>(x.data));
    }
    fail(GK_BAD_INPUT, "the type of %s is %d, which is no gk_type", name.c_str(), type);
  }

  // Calls visit(k, place) for the tensor's k-th value. In the program the sizes come first, and then the channels.
  template <class Visit>
  void walk(Sizes sizes, const Visit& visit) const {
    int64_t lengths[MOST_AXES + 1] = {1}, strides[MOST_AXES + 1] = {}, at[MOST_AXES + 1] = {}, count = 1;
    const int last = axes.size();
    for (const bool fixed : {true, false})
      for (int k = last; k && count; k--)
        if ((axes[k - 1] > 0) == fixed)
          strides[k] = count, count *= lengths[k] = sizes(axes[k - 1]), sound(count <= INT32_MAX, "tensors");
    for (int64_t k = 0, start = 0; k < count;) {
      for (int64_t j = 0; j < lengths[last]; j++) visit(k++, start + j * strides[last]);
      for (int axis = last - 1; axis > 0 && (start += strides[axis], ++at[axis] == lengths[axis]); axis--)
        start -= std::exchange(at[axis], 0) * strides[axis];
    }
  }
};

class TensorEncoder {
 public:
  const std::vector<Limit> limits;
  const std::vector<Leaf> inputs, outputs;

  explicit TensorEncoder(const Node& own)
      : limits(each_of<Limit>(own["sizes"])),
        inputs(each_of<Leaf>(own["inputs"])),
        outputs(each_of<Leaf>(own["outputs"])) {}

  // Returns the number of values in all outputs.
  int64_t encode(const gk_tensor* given, size_t count, Encoded& out) const {
    REQUIRE(count == inputs.size(), "the module takes %zu tensors, not %zu", inputs.size(), count);
    out.sizes.assign(limits.size(), -1), out.tensors.resize(count);
    for (size_t k = 0; k < count; k++) inputs[k].check_shape(given[k], limits, out.sizes);
    sound(!std::count(out.sizes.begin(), out.sizes.end(), -1), "tensors");
    const Sizes sizes{{out.sizes.data(), int64_t(out.sizes.size())}};
    for (size_t k = 0; k < count; k++) inputs[k].read(given[k], sizes, out.tensors[k].reals);
    int64_t total = 0;
    for (const Leaf& leaf : outputs) total += sizes.rows(leaf.axes);
    return total;
  }
};
