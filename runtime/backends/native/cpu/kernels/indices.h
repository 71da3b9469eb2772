// Lists of rows. A transpose, a broadcast or a gather moves no values: whatever reads them goes through such a list.
#pragma once
#include <numeric>
#include <vector>

#include "colours.h"
#include "team.h"
#include "vectors.h"

// The item's sizes. An axis is a length, or -1 - k for the k-th of them.
struct Sizes {
  Table named;

  int64_t operator()(int64_t axis) const { return axis > 0 ? axis : named[-1 - axis]; }

  // A list of axes starts with their number.
  int64_t rows(const int64_t* axes) const {
    int64_t count = 1;
    for (int64_t k = 1; k <= axes[0]; k++)
      if ((count *= (*this)(axes[k])) > INT32_MAX) throw std::bad_alloc();
    return count;
  }
};

// For each row of some axes, its row among those that follow in the list: their number, and their positions.
inline void spread(const int64_t* axes, Sizes sizes, Rows& out) {
  const int64_t *follows = axes + 1 + axes[0], count = sizes.rows(axes);
  int32_t* list = out.list(count);
  if (!count) return;
  list[0] = 0;
  for (int64_t k = axes[0], done = 1; k > 0; done *= sizes(axes[k--])) {
    int64_t step = 0;
    for (int64_t j = follows[0], stride = 1; j > 0; stride *= sizes(axes[1 + follows[j--]]))
      step += (follows[j] == k - 1) * stride;
    for (int64_t at = done, end = done * sizes(axes[k]); at < end; at++) list[at] = list[at - done] + step;
  }
}

// Group k is the rows that the result lists from its entry [k] up to its entry [k + 1]: those whose index is k.
inline void group(Table index, int64_t groups, Rows& out) {
  int32_t* list = out.list(groups + 1 + index.rows);
  std::fill_n(list, groups + 1, 0);
  for (int64_t row = 0; row < index.rows; row++) list[index[row]]++;
  list[0] += groups + 1;
  std::partial_sum(list, list + groups + 1, list);
  for (int64_t row = index.rows; row--;) list[--list[index[row]]] = row;
}

// The tables of runtime/program/passes/colours.py. A round is made when one of its tables is first needed.
class ColourTables {
 public:
  enum Which { CLASS, PAIR, ROW, COLUMN, PARENT, TRANSPOSED, GRAPH, SIZE };

  void forget() { made = 0; }

  void write(Which which, int64_t t, Table first, int64_t n, Rows& out, Workers workers) {
    const Round& round = t < 0 ? unordered(n) : refined(t, first, n, workers);
    const int64_t count = round.classes.size();
    if (which == CLASS) return out.borrow(round.index.data(), n * n, 0);
    if (which == PARENT) return out.borrow(round.parent.data(), count, 0);
    int32_t* list = which == SIZE ? nullptr : out.list(count);
    if (!list) out.shape(count, 2), std::fill(out[0], out[count], 0.f);
    for (int64_t k = 0; k < count; k++) {
      const auto [i, j, size] = round.classes[k];
      if (!list) out[k][i != j] = size;
      else if (which == TRANSPOSED) list[k] = round.index[j * n + i];
      else list[k] = which == PAIR ? i * n + j : which == ROW ? i : which == COLUMN ? j : 0;
    }
  }

  size_t bytes() const {
    size_t total = colours.bytes();
    for (const Round& round : rounds) total += 4 * round.index.capacity() + 16 * round.classes.capacity();
    return total;
  }

 private:
  using Round = ColourRound;
  Colours colours;
  std::vector<Round> rounds;
  size_t made = 0;

  const Round& refined(size_t t, Table first, int64_t n, Workers workers) {
    if (!made) colours.start(static_cast<const int32_t*>(first.data), n);
    rounds.resize(std::max(rounds.size(), t));
    for (; made < t; made++) colours.refine([&](auto... job) { workers.for_each(job...); }), rounds[made] = colours;
    return rounds[t - 1];
  }

  const Round& unordered(int64_t n) {
    rounds.resize(1);
    Round& round = rounds[0];
    if (std::exchange(made, 1)) return round;
    round.index.resize(n * n), round.classes.clear();
    for (int32_t i = 0; i < n; i++)
      for (int32_t j = i; j < n; j++) {
        round.index[i * n + j] = round.index[j * n + i] = round.classes.size();
        round.classes.push_back({i, j, 1 + (i != j)});
      }
    return round;
  }
};
