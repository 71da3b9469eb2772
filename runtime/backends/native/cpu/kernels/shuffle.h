// A gather whose indices never change.
//
// With AVX-512 it is a masked permutation of each vector that holds some of the wanted values. That takes a fraction of
// the time of the instruction for gathers, above all in a code with cyclic structure.
#pragma once
#include "vectors.h"

class Shuffle {
 public:
  Shuffle() = default;

  // The values that it reads must fill whole vectors.
  explicit Shuffle(std::vector<int32_t> wanted) : indices(std::move(wanted)), starts{0} {
    for (size_t at = 0; LANES == 16 && at < indices.size(); at += LANES) {
      for (int lane = 0; lane < LANES; lane++) {
        const int32_t source = indices[at + lane] / LANES * LANES;
        auto part =
            std::find_if(parts.begin() + starts.back(), parts.end(), [&](Part x) { return x.source == source; });
        if (part == parts.end()) part = parts.insert(part, {source, 0});
        part->lanes |= 1 << lane;
      }
      starts.push_back(parts.size());
    }
  }

  // One vector, from that index on.
  Floats operator()(const float* values, size_t at) const {
#if LANES == 16
    const __m512i lanes = load<__m512i>(&indices[at]);
    const Part *part = &parts[starts[at / LANES]], *const end = parts.data() + starts[at / LANES + 1];
    __m512 found = _mm512_maskz_permutexvar_ps(0xffff, lanes, load<__m512>(values + part->source));
    while (++part < end)
      found = _mm512_mask_permutexvar_ps(found, part->lanes, lanes, load<__m512>(values + part->source));
    return (Floats)found;
#else
    return gather(values, &indices[at]);
#endif
  }

 private:
  struct Part {
    int32_t source;
    uint16_t lanes;
  };
  std::vector<int32_t> indices, starts;
  std::vector<Part> parts;
};
