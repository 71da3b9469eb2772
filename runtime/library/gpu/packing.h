// Packs items into the GPU kernels' input. runtime/backends/native/cuda/packing.py describes the layout.
#pragma once
#include <utility>

#include "library/items.h"

struct Packed {
  int64_t items = 0, rows = 0, words = 0;

  // log2 of the rows of the smallest capacity that holds this batch.
  int log_rows() const {
    int found = 7;
    while (int64_t{1} << found < std::max(rows, (words + 3) / 4)) found++;
    return found;
  }
};

class Packing {
 public:
  static constexpr int64_t MOST_ITEMS = 256;
  const int64_t most_rows;

  explicit Packing(const Node& own) : most_rows(own["most_rows"].whole(1)) {
    for (const Node& axes : own["slots"].list()) slots.push_back(axes.array<int32_t>());
    const int64_t last = int64_t(slots.size()) - 1;
    for (const Node& input : own["inputs"].list())
      inputs.push_back({input["tensor"].whole(1), input["indexes"].whole(-1, last)});
    pairs = own["pairs"].whole(-1, last);
    sound(pairs < 0 || slots[pairs].size() == 2, "slots");
  }

  // Packs as many jobs as there is room for, and at least one.
  Packed pack(Span<Job> jobs, int32_t* buffer, int64_t room, std::vector<int64_t>& sums) const {
    const int64_t count = slots.size(), all = count + inputs.size(), header = HEADER + all;
    const auto need = [&](const Job& job, int64_t k) {
      if (k < count) return job.sizes().rows(slots[k]);
      return sound(inputs[k - count].tensor < job.count, "inputs"), job.inputs[inputs[k - count].tensor].rows;
    };
    const auto side = [&](const Job& job) { return pairs < 0 ? 0 : job.sizes()(slots[pairs][0]); };
    Packed packed{0, 0, header};
    int64_t bands = 0;
    sums.assign(all, 0);
    for (const Job& job : Span<Job>{jobs.data, std::min(jobs.size, MOST_ITEMS)}) {
      const int64_t own_bands = (side(job) + BAND - 1) / BAND;
      int64_t rows = 0, words = packed.words + BAND_WORDS * own_bands + 1 + 2 * count;
      for (int64_t k = 0; k < all; k++)
        k < count ? rows = std::max(rows, sums[k] + need(job, k)) : words += need(job, k);
      if (words > room || (packed.items && rows > most_rows)) break;
      for (int64_t k = 0; k < all; k++) sums[k] += need(job, k);
      packed = {packed.items + 1, rows, words}, bands += own_bands;
    }
    sound(packed.items, "room for an item");

    // From here on the sums are each slot's next row, and each input's next word.
    const auto write = [&](int64_t& at, auto... values) { ((buffer[at++] = int32_t(values)), ...); };
    int64_t header_at = HEADER, bands_at = header;
    for (int64_t k = 0; k < count; k++) write(header_at, std::exchange(sums[k], 0));
    for (int64_t k = count; k < all; k++) write(header_at, bands_at), bands_at += std::exchange(sums[k], bands_at);
    int64_t records_at = bands_at + BAND_WORDS * bands;
    std::fill_n(buffer, HEADER, 0);
    write(header_at = 0, packed.items, bands, bands_at, records_at);
    for (const Job& job : Span<Job>{jobs.data, packed.items}) {
      for (int64_t k = count; k < all; k++) {
        const auto [tensor, indexes] = inputs[k - count];
        const Table given = job.inputs[tensor];
        int32_t* const to = buffer + std::exchange(sums[k], sums[k] + given.rows);
        if (given.rows) std::memcpy(to, given.data, 4 * given.rows);
        for (int64_t row = 0, first = indexes < 0 ? 0 : sums[indexes]; first && row < given.rows; row++)
          to[row] += first;
      }
      for (int64_t i = 0, n = side(job); i < n; i += BAND) write(bands_at, n, sums[pairs], i);
      write(records_at, 0);
      for (int64_t k = 0; k < count; k++) write(records_at, need(job, k), sums[k]), sums[k] += need(job, k);
    }
    return packed;
  }

 private:
  static constexpr int64_t HEADER = 64, BAND = 4, BAND_WORDS = 3;

  struct Input {
    int64_t tensor;   // Its place in a job.
    int64_t indexes;  // The slot whose rows it names, or -1.
  };
  std::vector<std::vector<int32_t>> slots;
  std::vector<Input> inputs;
  int64_t pairs;  // The slot of the products, or -1.
};
