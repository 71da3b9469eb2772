// What `Word` and the decoders' codecs do to a word. runtime/items/llr_scale.py gives the reasons for its scaling.
#pragma once
#include "arrays.h"

class WordEncoder {
 public:
  const int64_t bits;
  const bool stops;  // Whether it is the decoder that contains sum-product. The paper's also takes the syndrome.

  explicit WordEncoder(const Node& own)
      : bits(own["bits"].whole(1, 1 << 24)), stops(own["stops"].truth()),
        members(own["members"].array<int32_t>()), ends(own["ends"].array<int32_t>()) {
    sound(!ends.empty() && ends[0] >= 0 && std::is_sorted(ends.begin(), ends.end()), "code");
    sound(size_t(ends.back()) == members.size(), "code");
    for (const int32_t bit : members) sound(0 <= bit && bit < bits, "code");
  }

  // Checks a word's LLRs, and scales them as the network takes them.
  void read(const float* llr, float* to) const {
    double sums[8] = {}, squares = 0;
    for (int64_t i = 0; i < bits; i++) to[i] = llr[i] > FLT_MAX ? FLT_MAX : llr[i] < -FLT_MAX ? -FLT_MAX : llr[i];
    for (int64_t i = 0; i + 8 <= bits; i += 8)
      for (int k = 0; k < 8; k++) sums[k] += double(to[i + k]) * to[i + k];
    for (int64_t i = bits / 8 * 8; i < bits; i++) squares += double(to[i]) * to[i];
    for (const double sum : sums) squares += sum;
    if (!(bits < squares && squares < 1024 * bits)) check(to), rescale(to);
  }

  void encode(const float* llr, Encoded& out) const {
    out.tensors.resize(2);
    std::vector<float>&own = out.tensors[0].reals, &syndrome = out.tensors[1].reals;
    own.resize(bits), syndrome.resize(ends.size()), read(llr, own.data());
    for (size_t c = 0; c < ends.size(); c++) syndrome[c] = fails(own.data(), c);
  }

  bool is_codeword(const float* llr) const {
    for (size_t c = 0; c < ends.size(); c++)
      if (fails(llr, c)) return false;
    return true;
  }

 private:
  const std::vector<int32_t> members, ends;  // All checks' bits in a row, and where each check ends.

  bool fails(const float* llr, size_t check) const {
    bool odd = false;
    for (int32_t k = check ? ends[check - 1] : 0; k < ends[check]; k++) odd ^= llr[members[k]] > 0;
    return odd;
  }

  void check(const float* llr) const {
    for (int64_t i = 0; i < bits; i++) REQUIRE(llr[i] == llr[i], "the LLR of bit %lld is NaN", (long long)i);
    const int64_t zeros = std::count(llr, llr + bits, 0.f), ones = std::count(llr, llr + bits, 1.f);
    REQUIRE(!zeros || !ones || zeros + ones < bits,
            "the word has only 0s and 1s, and 0 stands for an erased bit; give hard decisions as -L for 0 and L for 1, "
            "where L = log((1 - p)/p) if a share p of them is wrong");
  }

  void rescale(float* llr) const {
    float top = 0;
    double level = 0, count = 0;
    for (int64_t i = 0; i < bits; i++) top = std::abs(llr[i]) < FLT_MAX ? std::max(top, std::abs(llr[i])) : top;
    for (int64_t i = 0; i < bits; i++)
      if (llr[i] != 0 && std::abs(llr[i]) < top) level += std::log2(std::abs(llr[i])), count++;
    if (!count || !((level /= count) > std::log2(64.) || (level < std::log2(0.2) && count >= 16))) return;
    const double factor = std::exp2(std::nearbyint(std::log2(stops ? 16. : 3.) - level));
    for (int64_t i = 0; i < bits; i++)
      if (std::abs(llr[i]) < FLT_MAX)
        llr[i] = std::clamp(stops ? std::nearbyint(llr[i] * factor) : llr[i] * factor, -127., 127.);
  }
};
