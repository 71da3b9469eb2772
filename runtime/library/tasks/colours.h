// The same hashed 2-FWL rounds as colours.py, for the encoder and for the CPU kernels.
#pragma once
#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

struct ColourRound {
  struct Class {
    int32_t i, j, size;  // One of its pairs, and how many it has.
  };
  std::vector<int32_t> index;   // Each pair's colour.
  std::vector<int32_t> parent;  // Each colour's colour a round earlier.
  std::vector<Class> classes;
};

// Refines the colours round by round. Its base class holds the latest round.
//
// A round is one product of two matrices of odd 64-bit keys, which are looked up by colour, plus a key for the pair's
// own colour. So colours are hashes, and two classes could merge by chance.
class Colours : public ColourRound {
 public:
  void start(const int32_t* colours, int64_t nodes) {
    n = nodes, stable = false;
    index.assign(colours, colours + n * n), classes.clear();
  }

  // `for_each(count, work, task)` calls the task for each number below the count, in any order.
  template <class ForEach>
  void refine(const ForEach& for_each) {
    before = index;
    if (stable) return std::iota(parent.begin(), parent.end(), 0);
    left.resize(n * n), right.resize(n * n), signature.resize(n * n);
    for (int64_t i = 0; i < n; i++)
      for (int64_t j = 0; j < n; j++)
        left[i * n + j] = key(before[i * n + j], 0), right[j * n + i] = key(before[i * n + j], 1);
    for_each(n, 16. * n * n * n, [&](int64_t i) {
      for (int64_t j = 0; j < n; j++) {
        uint64_t sum = key(before[i * n + j], 2);
        for (int64_t k = 0; k < n; k++) sum += left[i * n + k] * right[j * n + k];
        signature[i * n + j] = sum;
      }
    });

    int bits = 1;
    while (int64_t{1} << bits < 2 * n * n) bits++;
    slots.assign(size_t{1} << bits, -1);
    const size_t earlier = classes.size();
    classes.clear(), parent.clear();
    // Classes are numbered by bands of columns, so that the product reads one band at a time.
    const int64_t band = n <= 48 ? n : 16;
    for (int64_t first = 0; first < n; first += band)
      for (int32_t i = 0; i < n; i++)
        for (int32_t j = first; j < std::min(n, first + band); j++) index[i * n + j] = count(i, j, bits);
    stable = classes.size() == earlier || int64_t(classes.size()) == n * n;
  }

  size_t bytes() const {
    const size_t lists = index.capacity() + before.capacity() + parent.capacity() + slots.capacity();
    return 4 * lists + 8 * (left.capacity() + right.capacity() + signature.capacity()) +
           sizeof(Class) * classes.capacity();
  }

 private:
  int64_t n = 0;
  std::vector<int32_t> before;
  bool stable = false;  // No later round can split a class.
  std::vector<uint64_t> left, right, signature;
  std::vector<int32_t> slots;

  // SplitMix64, made odd: a colour that mapped to 0 would vanish from the product.
  static uint64_t key(uint64_t colour, int table) {
    uint64_t z = (3 * colour + table + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) | 1;
  }

  int32_t count(int32_t i, int32_t j, int bits) {
    const uint64_t own = signature[i * n + j];
    for (size_t at = own >> (64 - bits);; at = (at + 1) & (slots.size() - 1)) {
      if (slots[at] < 0) {
        slots[at] = classes.size();
        classes.push_back({i, j, 0}), parent.push_back(before[i * n + j]);
      }
      Class& found = classes[slots[at]];
      if (signature[found.i * n + found.j] == own) return found.size++, slots[at];
    }
  }
};
