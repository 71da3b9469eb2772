// The machine code for one architecture, and its launches. export/packed/gpu.py describes them.
#pragma once
#include <array>
#include <map>
#include <optional>
#include <string>

#include "packing.h"

struct Kernel {
  const std::string name, code;
  const int64_t shared_bytes, parameters;
  const bool chained;  // Whether it may start while the launch before it runs.

  explicit Kernel(const Node& own)
      : name(own["name"].text()),
        code(own["code"].array<char>().begin(), own["code"].array<char>().end()),
        shared_bytes(own["shared"].whole()),
        parameters(own["parameters"].whole(0, 4096)),
        chained(own["chained"].truth()) {}
};

struct Launch {
  enum Space { PACKED, WEIGHTS, SCRATCH, OUTPUT, SPACES };
  const int64_t kernel, warps;
  const std::vector<int32_t> grid, spaces;  // Each pointer lies in a space, at an offset.
  const std::vector<int64_t> offsets;
  const std::vector<float> numbers;

  Launch(const Node& own, const std::vector<Kernel>& kernels)
      : kernel(own["kernel"].whole(0, int64_t(kernels.size()) - 1)), warps(own["warps"].whole(1, 32)),
        grid(own["grid"].array<int32_t>(3)), spaces(own["spaces"].array<int32_t>()),
        offsets(own["offsets"].array<int64_t>(spaces.size())), numbers(own["numbers"].array<float>()) {
    for (const int32_t space : spaces) sound(0 <= space && space < SPACES, "launches");
    sound(int64_t(spaces.size() + numbers.size()) <= kernels[kernel].parameters, "launches");
  }
};

// What runs at one capacity.
struct Plan {
  int64_t scratch;
  std::vector<int64_t> starts;  // Where each result starts among the outputs.
  std::vector<Launch> launches;
};

struct Plans {
  struct Shape {
    std::vector<int32_t> axes;
    int64_t width;
  };
  // The index of a scatter: a value for each row of `axes`, which names a row of `groups`.
  struct Grouped {
    std::vector<int32_t> axes, groups;
  };

  const int64_t architecture, words, outputs;  // The last two are the room in a worker's buffers.
  std::vector<Kernel> kernels;
  std::map<std::pair<int, bool>, Plan> by_capacity;  // By the logarithm of its rows, and whether it has several items.
  std::vector<Shape> results;
  std::vector<Grouped> grouped;
  std::optional<Packing> packing;  // A decoder has none.
  const std::vector<int32_t> entry_of;  // For a decoder, each edge's place among the `entries`.
  const int64_t entries, bits, batch;

  explicit Plans(const Node& own)
      : architecture(own["architecture"].whole()), words(own["words"].whole(4)), outputs(own["outputs"].whole(1)),
        entry_of(own["entry_of"].array<int32_t>()), entries(own["entries"].whole_or(0)), bits(own["bits"].whole_or(0)),
        batch(own["batch"].whole(1, Packing::MOST_ITEMS)) {
    for (const Node& kernel : own["kernels"].list()) kernels.emplace_back(kernel);
    for (const Node& result : own["results"].list())
      results.push_back({result["axes"].array<int32_t>(), result["width"].whole(1)});
    for (const Node& index : own["grouped"].list())
      grouped.push_back({index["axes"].array<int32_t>(), index["groups"].array<int32_t>()});
    if (own["packing"]) packing.emplace(own["packing"]);
    for (const int32_t entry : entry_of) sound(0 <= entry && entry < entries, "entries");
    sound(4 + std::max(bits * batch, bits + entries) <= words && bits * batch <= outputs, "buffers");
    for (const Node& each : own["plans"].list()) {
      const int log_rows = each["log_rows"].whole(0, 29);
      Plan plan{each["scratch"].whole(0, INT64_MAX), each["starts"].array<int64_t>(results.size()), {}};
      for (const Node& launch : each["launches"].list()) plan.launches.emplace_back(launch, kernels);
      for (const int64_t start : plan.starts) sound(0 <= start && start <= outputs, "results");
      sound(int64_t{4} << log_rows <= words, "buffers");
      by_capacity.emplace(std::pair(log_rows, each["several"].truth()), std::move(plan));
    }
  }
};
