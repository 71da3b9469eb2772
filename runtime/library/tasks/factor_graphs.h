// `FactorCodec.encode`, as a program takes it. export/packed/tasks.py describes the encoder, and names what it makes.
#pragma once
#include "arrays.h"

class FactorEncoder {
 public:
  // The variables come first among the sizes, and their features among the tensors. Then each type has these.
  enum { FACTORS, EDGES, PAIRS, SIZES };
  enum { FEATURES, EDGE_FACTOR, EDGE_VARIABLE, EDGE_POSITION, EDGE_ROWS, PAIR_EDGE, PAIR_VARIABLE, TENSORS };

  struct Room {
    std::vector<int32_t> starts, degree, last;
  };

  const Limit variables;
  const int64_t classes;

  explicit FactorEncoder(const Node& own)
      : variables(own["variables"]), classes(own["classes"].whole(1)), features(own["variable_features"]),
        pairs(own["pairs"].truth()), names(texts_of(own["names"])), types(each_of<Type>(own["types"])) {
    sound(names.size() == types.size() && variables.least >= 1, "types");
  }

  int64_t outputs_of(const gk_factor_graph& graph) const { return variables.held(graph.num_variables) * classes; }

  void encode(const gk_factor_graph& graph, Encoded& out, Room& room) const {
    const int32_t n = variables.held(graph.num_variables);
    REQUIRE(graph.factors || !graph.num_types, "num_types is %zu, and factors is NULL", graph.num_types);
    const Span<gk_factors> given{graph.factors, int64_t(std::min(graph.num_types, types.size() + 1))};
    for (const gk_factors& own : given) {
      REQUIRE(own.type && std::count(names.begin(), names.end(), own.type),
              "unknown factor type '%.80s'; choose from %s", own.type ? own.type : "", listed(names).c_str());
      for (const gk_factors* earlier = given.data; earlier < &own; earlier++)
        REQUIRE(std::strcmp(earlier->type, own.type), "the type '%s' is given twice; join its factors", own.type);
    }
    out.sizes.assign(1 + SIZES * types.size(), n), out.tensors.resize(1 + TENSORS * types.size());
    masked(features, "variable_features", graph.variable_features, n, out.tensors[0].reals);
    for (size_t k = 0; k < types.size(); k++) try {
        const gk_factors* own =
            std::find_if(given.begin(), given.end(), [&](const gk_factors& x) { return names[k] == x.type; });
        encode(types[k], own == given.end() ? gk_factors{} : *own, n, &out.sizes[1 + SIZES * k],
               &out.tensors[1 + TENSORS * k], room);
    } catch (const Failure& failure) {
      fail(failure.status, "the factors '%s': %s", names[k].c_str(), failure.message);
    }
  }

 private:
  struct Type {
    const Scaling features, edge_features;
    const Limit factors, arity, degree;

    explicit Type(const Node& own)
        : features(own["features"]), edge_features(own["edge_features"]),
          factors(own["factors"]), arity(own["arity"]), degree(own["degree"]) {}
  };

  const Scaling features;
  const bool pairs;
  const std::vector<std::string> names;
  const std::vector<Type> types;

  // Each row ends in a 1. With no rows there is one of zeros, as the original has.
  static void masked(const Scaling& scaling, const char* name, gk_rows given, int64_t rows, std::vector<float>& out) {
    const Matrix values = Matrix::of(given, rows, name);
    const int64_t width = scaling.width() + 1;
    out.assign(std::max<int64_t>(1, rows) * width, rows > 0);
    for (int64_t k = 0; k < rows; k++) scaling.apply(name, values, k, &out[k * width]);
  }

  // Checks each factor's variables, and notes in `room` where they start. Returns the largest arity.
  static int32_t check_scopes(const Type& type, const gk_factors& own, int32_t n, Room& room) {
    REQUIRE((own.arities && own.variables) || !own.count, "their arities or their variables are NULL");
    room.starts.assign(1, 0), room.degree.assign(n, 0), room.last.assign(n, -1);
    int32_t largest = 0;
    for (int32_t f = 0, count = type.factors.held(own.count); f < count; f++) {
      const int32_t start = room.starts[f], arity = own.arities[f];
      REQUIRE(0 < arity && arity <= INT32_MAX - start, "factor %d has an arity of %d", f, arity);
      largest = std::max(largest, type.arity.held(arity)), room.starts.push_back(start + arity);
      for (const int32_t i : Span<int32_t>{own.variables + start, arity}) {
        REQUIRE(0 <= i && i < n && room.last[i] < f, "factor %d must list different variables from 0 to %d", f, n - 1);
        room.last[i] = f, room.degree[i]++;
      }
    }
    type.degree.held(*std::max_element(room.degree.begin(), room.degree.end()));
    return largest;
  }

  // The edges are listed by their positions.
  void encode(const Type& type, const gk_factors& own, int32_t n, int32_t* sizes, Encoded::Tensor* out,
              Room& room) const {
    const int32_t largest = check_scopes(type, own, n, room), count = own.count, width = type.edge_features.width();
    const Matrix edge_features = Matrix::of(own.edge_features, room.starts.back(), "edge_features");
    masked(type.features, "features", own.features, count, out[FEATURES].reals);
    for (int k = 0; k < TENSORS; k++) out[k].wholes.clear();
    out[EDGE_ROWS].reals.resize(int64_t(room.starts.back()) * width);
    int32_t edge = 0;
    for (int32_t position = 0; position < largest; position++)
      for (int32_t f = 0; f < count; f++) {
        const int32_t start = room.starts[f], at = start + position;
        if (position >= own.arities[f]) continue;
        out[EDGE_FACTOR].wholes.push_back(f), out[EDGE_VARIABLE].wholes.push_back(own.variables[at]);
        out[EDGE_POSITION].wholes.push_back(position);
        type.edge_features.apply("edge_features", edge_features, at,
                                 out[EDGE_ROWS].reals.data() + int64_t(edge) * width);
        for (int32_t other = start; pairs && other < room.starts[f + 1]; other++)
          if (other != at)
            out[PAIR_EDGE].wholes.push_back(edge), out[PAIR_VARIABLE].wholes.push_back(own.variables[other]);
        edge++;
      }
    sizes[FACTORS] = std::max(1, count), sizes[EDGES] = edge, sizes[PAIRS] = out[PAIR_EDGE].wholes.size();
  }
};
