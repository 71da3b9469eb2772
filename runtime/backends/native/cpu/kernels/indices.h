// Lists of rows. A transpose, a broadcast or a gather moves no values: whatever reads them goes through such a list.
#pragma once
#include "team.h"
#include "vectors.h"

using Axes = std::vector<int32_t>;

// The list of a broadcast or a transpose: for each row of `axes`, the operand's row that it reads.
// `follows` has the position in `axes` of each of the operand's axes.
inline void spread(const Axes& axes, const Axes& follows, Sizes sizes, Rows& out) {
  const int64_t count = sizes.rows(axes);
  int32_t* list = out.list(count);
  if (!count) return;
  list[0] = 0;
  for (int64_t k = axes.size(), done = 1; k--; done *= sizes(axes[k])) {
    int64_t step = 0;
    for (int64_t j = follows.size(), stride = 1; j--;) {
      step += (follows[j] == k) * stride;
      if ((stride *= sizes(axes[follows[j]])) > INT32_MAX) throw std::bad_alloc();
    }
    for (int64_t at = done, end = done * sizes(axes[k]); at < end; at++) list[at] = list[at - done] + step;
  }
}

// Sorts the rows into groups by their index. In the result, the rows of group k lie from position out[k] to out[k + 1].
inline void group(Table index, int64_t groups, Rows& out) {
  int32_t* list = out.list(groups + 1 + index.rows);
  std::fill_n(list, groups + 1, 0);
  for (int64_t row = 0; row < index.rows; row++) list[index[row]]++;
  list[0] += groups + 1;
  std::partial_sum(list, list + groups + 1, list);
  for (int64_t row = index.rows; row--;) list[--list[index[row]]] = row;
}

// The operator Index. `before` may be absent.
inline void positions(Source x, Table before, int64_t length, Rows& out) {
  int32_t* list = out.list(x.count);
  for (int64_t row = 0; row < x.count; row++) {
    const double wanted = *x[row];
    list[row] = (wanted > 0 && length ? int64_t(std::min<double>(wanted, length - 1)) : 0) +
                (before.data ? before[row] * length : 0);
  }
}

// Numbers the rows, so that two get one number if `same` says so. Such rows must have equal hashes.
template <class Hash, class Same>
void number(int64_t rows, const Hash& hash, const Same& same, Rows& out) {
  int bits = 1;
  while (int64_t{1} << bits < 2 * rows) bits++;
  int32_t *const list = out.list(rows + (int64_t{1} << bits)), *const slots = list + rows, count = 0;
  std::fill_n(slots, int64_t{1} << bits, -1), out.count = rows;
  for (int64_t row = 0; row < rows; row++) {
    uint64_t at = hash(row) * 0x9e3779b97f4a7c15 >> (64 - bits);
    while (slots[at] >= 0 && !same(slots[at], row)) at = (at + 1) & ((uint64_t{1} << bits) - 1);
    list[row] = slots[at] < 0 ? (slots[at] = row, count++) : list[slots[at]];
  }
}

// Numbers the distinct rows. Two rows are alike if their bits are equal, and so are their numbers in `before`.
inline void distinct(Source x, Table before, Rows& out) {
  const auto hash = [&](int64_t row) {
    Words mixed = {};
    for (int64_t c = 0; c < x.width; c += LANES) mixed = (mixed ^ mixed >> 15 ^ load<Words>(x[row] + c)) * 0x85ebca6b;
    uint64_t sum = before.data ? before[row] : 0;
    for (int lane = 0; lane < LANES; lane++)
      sum += uint64_t(mixed[lane] ^ mixed[lane] >> 15) * ((lane + 1) * 0x9e3779b1u | 1);
    return sum;
  };
  number(x.count, hash, [&](int64_t a, int64_t b) {
    return (!before.data || before[a] == before[b]) && !std::memcmp(x[a], x[b], 4 * x.width);
  }, out);
}

// Round 0 of the colours. A pair's colour depends on its number, its transpose's, and whether it is on the diagonal.
inline void first_colours(Table own, int64_t n, Rows& out) {
  const auto key = [&](uint32_t pair) {
    const uint32_t i = pair / uint32_t(n), j = pair - i * n;
    return uint64_t(own[pair]) << 32 | uint32_t(i == j ? -1 : own[j * n + i]);
  };
  number(n * n, [&](int64_t pair) { return key(pair) * 0xbf58476d1ce4e5b9 >> 29; },
         [&](int64_t a, int64_t b) { return key(a) == key(b); }, out);
}

// The tables of runtime/program/passes/colours.py. A round is made when one of its tables is first needed.
class ColourTables {
 public:
  enum Which { CLASS, PAIR, ROW, COLUMN, PARENT, TRANSPOSED, GRAPH, SIZE, FIRST, SECOND };

  void forget() { made = 0, started = false; }

  // Writes one table of round t. Returns the round's number of classes.
  int64_t write(Which which, int64_t t, Table first, int64_t n, Rows& out, Workers workers) {
    sound(!(made || started) || (n == nodes && (t < 0) == of_unordered), "colours");
    nodes = n, of_unordered = t < 0;
    const Round& round = t < 0 ? unordered(n) : t == 0 ? given(first, n) : refined(t, first, n, workers);
    const int64_t count = round.classes.size();
    sound(which != PARENT || t > 0, "colours");
    if (which == CLASS) return out.borrow(round.index.data(), n * n, 0), count;
    if (which == PARENT) return out.borrow(round.parent.data(), count, 0), count;
    if (which == FIRST || which == SECOND) {
      if (count * n > INT32_MAX) throw std::bad_alloc();
      int32_t* list = out.list(count * n);
      for (const auto& [i, j, size] : round.classes)
        for (int32_t k = 0; k < n; k++) *list++ = which == FIRST ? i * n + k : k * n + j;
      return count;
    }
    int32_t* list = which == SIZE ? nullptr : out.list(count);
    if (!list) out.shape(count, 2), std::fill(out[0], out[count], 0.f);
    for (int64_t k = 0; k < count; k++) {
      const auto [i, j, size] = round.classes[k];
      if (!list) out[k][i != j] = size;
      else if (which == TRANSPOSED) list[k] = round.index[j * n + i];
      else list[k] = which == PAIR ? i * n + j : which == ROW ? i : which == COLUMN ? j : 0;
    }
    return count;
  }

  size_t bytes() const {
    size_t total = colours.bytes() + 4 * start.index.capacity() + 16 * start.classes.capacity();
    for (const Round& round : rounds) total += 4 * round.index.capacity() + 16 * round.classes.capacity();
    return total;
  }

 private:
  using Round = ColourRound;
  Colours colours;
  std::vector<Round> rounds;
  Round start;
  size_t made = 0;
  int64_t nodes = 0;
  bool started = false, of_unordered = false;

  // Its classes are numbered as they first appear.
  const Round& given(Table first, int64_t n) {
    if (std::exchange(started, true)) return start;
    start.index.assign(static_cast<const int32_t*>(first.data), static_cast<const int32_t*>(first.data) + n * n);
    start.classes.clear();
    for (int32_t i = 0; i < n; i++)
      for (int32_t j = 0; j < n; j++) {
        sound(size_t(first[i * n + j]) <= start.classes.size(), "colours");
        if (size_t(first[i * n + j]) == start.classes.size()) start.classes.push_back({i, j, 0});
        start.classes[first[i * n + j]].size++;
      }
    return start;
  }

  const Round& refined(size_t t, Table first, int64_t n, Workers workers) {
    if (!made) colours.start(static_cast<const int32_t*>(first.data), n);
    rounds.resize(std::max(rounds.size(), t));
    for (; made < t; made++) colours.refine([&](auto... job) { workers.for_each(job...); }), rounds[made] = colours;
    return rounds[t - 1];
  }

  const Round& unordered(int64_t n) {
    rounds.resize(std::max<size_t>(rounds.size(), 1));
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
