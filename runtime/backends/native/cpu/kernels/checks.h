// Whether a call stays within its operands. The kernels check nothing, and a packed file may hold any calls.
//
// Only counts and widths are compared. That covers indices too, since each list of rows knows its largest entry.
#pragma once
#include "calls.h"

class Operands {
 public:
  Operands(const Call& call, const std::vector<Rows>& registers) : call(call) {
    for (size_t k = 0; k < read.size(); k++) read[k] = call.reads[k] < 0 ? nullptr : &registers[call.reads[k]];
  }

  const Rows* stored(int k) const { return read[k]; }
  Source source(int k) const { return Source(read[k], read[Call::VALUES + k]); }
  Table list() const { return read[Call::LIST] ? read[Call::LIST]->table() : Table{}; }

  bool fit(const Job& job, Sizes sizes, const std::vector<Weights>& layers) const {
    const Rows* const list = read[Call::LIST];
    for (int k = 0; k < Call::VALUES; k++)
      if (const Rows* through = read[Call::VALUES + k]; through && !(read[k] && within(through, read[k]->count)))
        return false;
    if (list && list->width) return false;

    const Source a = source(0), b = source(1);
    const int64_t width = call.width, mode = call.mode, number = call.number;
    const bool whole = a.width && !read[Call::VALUES], alike = a.width && a.width == width;
    const int64_t n = call.axes.empty() ? -1 : sizes(call.axes.back());
    const int64_t pairs = n < 0 || n * n > INT32_MAX ? -1 : n * n;
    const auto groups_of = [&](int64_t rows) { return list && list->groups >= 0 && list->reach == rows; };
    const auto adds = [&](int k, int64_t rows) { return !read[k] || (source(k).width == width && covers(k, rows)); };
    const auto under = [&](int64_t end) {
      return std::all_of(call.wholes.begin(), call.wholes.end(), [&](int32_t x) { return 0 <= x && x < end; });
    };
    switch (call.kind) {
      case INPUT: return 0 < number && number < job.count;
      case CONSTANT: return width ? call.reals.count : call.wholes.size();
      case DIAGONAL: return width && n >= 0;
      case POSITION: return width;
      case OUTPUT: return read[0] && !width;

      case COLOURS:
        return mode <= ColourTables::SECOND && pairs >= 0 && number < 1000 &&
               (number < 0 || (list && list->count == pairs));
      case DISTINCT: return a.width && (!list || list->count == a.count);
      case FIRST_COLOURS: return list && list->count == pairs;
      case SPREAD: return call.wholes.size() <= 8 && under(call.axes.size());
      case TAKE: return read[0] && !a.width && within(list, a.stored);
      case GROUP: return within(list, sizes.rows(call.axes));
      case INDEX: return a.width && n >= 0 && sizes.rows(call.axes) >= 0 && (!list || list->count == a.count);

      case LINEAR: {
        if (number < 0 || number >= int64_t(layers.size())) return false;
        const Weights& own = layers[number];
        return whole && a.width == own.inputs && width == own.outputs && adds(1, a.count) && adds(2, a.count) &&
               (!list || (list->count == a.count && within(list, own.layers)));
      }
      case POINTWISE:
        if (!width || mode >= FUNCTIONS || number < 0 || number >= Call::VALUES) return false;
        for (int k = 0; k < (mode == WHERE ? 3 : mode < WHERE ? 2 : 1); k++)
          if ((source(k).width != width && source(k).width != 1) || !covers(k, source(number).count)) return false;
        return true;
      case LAYER_NORM: return whole && alike && call.reals.count == 3;
      case PICK:
        return width && (call.wholes.empty() ? 0 <= number && number + width <= a.width
                                             : int64_t(call.wholes.size()) == width && under(a.width));
      case JOIN: return a.width && b.width && width == a.width + b.width && covers(1, a.count);
      case RESHAPE: return whole && width;
      case SCATTER: return whole && alike && groups_of(a.count) && adds(1, list->groups) && adds(2, list->groups);
      case REDUCE:
        return a.width && width && width % a.width == 0 && mode <= MEAN && (!list || groups_of(a.count)) &&
               (!read[1] || (b.width >= width / a.width && covers(1, a.count)));
      case STANDARDISE: return whole && alike && (!read[1] || (b.width && covers(1, a.count)));
      case PRODUCT:
        return alike && b.width == width && pairs >= 0 && covers(0, pairs) && covers(1, pairs) &&
               (!list || (within(list, pairs) && (pairs || !list->count)));
      case DOT: return width && a.width && a.width == b.width && a.width % width == 0 && covers(1, a.count);
      case SOFTMAX: return alike && groups_of(a.count);
      case MIX:
        return a.width && width && b.width == width && width % a.width == 0 && under(a.width) && groups_of(a.count) &&
               covers(1, a.count) && adds(2, list->groups);

      // These follow the indices in an item's tables as they are. So `Machine` takes them from no file.
      case START: case PROPAGATE: case CORRECT: case SCORE: return true;
      default: return false;
    }
  }

 private:
  const Call& call;
  std::array<const Rows*, Call::LIST + 1> read;

  bool covers(int k, int64_t rows) const { return source(k).count == rows || source(k).count == 1; }

  // A value with no rows has one of zeros in its place.
  static bool within(const Rows* list, int64_t rows) {
    return list && !list->width && list->groups < 0 && list->reach <= std::max<int64_t>(1, rows);
  }
};

// Records a list's largest entry, once a call has made the list.
inline void measure_reach(Rows& list) {
  uint32_t largest = 0;
  const auto* entries = reinterpret_cast<const uint32_t*>(list.data);
  for (int64_t k = 0; k < list.count; k++) largest = std::max(largest, entries[k]);
  list.reach = largest + int64_t{1}, list.groups = -1;
}
