// Checks a network on its golden cases. export/packed/golden.py turns the criteria into the rules that are read here.
#pragma once
#include <array>

#include "stored_items.h"

class Parity {
 public:
  // As in golden.py. All but the first are means over a rule's cases.
  enum Measure { LARGEST_ERROR, MEAN_ERROR, FLIPPED, WRONG_BITS, WRONG_WORDS, MEASURES };
  using Measured = std::array<double, MEASURES>;

  std::vector<Measured> measured;  // One for each case. Errors are in units of each output's spread.
  std::string complaint;           // The first rule that is broken, if any.

  Parity(Network& network, const Node& golden) : cases(golden["cases"].list()) {
    std::vector<const Node*> items;
    for (const Node& each : cases) items.push_back(&each["item"]);
    sound(!items.empty(), "cases");
    for (const std::vector<double>& outputs : StoredItems::answer(network, items))
      measured.push_back(measure(cases[measured.size()], outputs));
    judge(golden, measured);
    if (!network.runner->has_a_path_for_one) return;
    std::vector<Measured> alone = measured;
    for (size_t k = 0; k < cases.size(); k += 5)
      alone[k] = measure(cases[k], StoredItems::answer(network, {items[k]})[0]);
    judge(golden, alone);
  }

 private:
  const std::vector<Node>& cases;

  static Measured measure(const Node& own, const std::vector<double>& outputs) {
    const Span<double> expected = own["expected"].array<double>(outputs.size()), unit = own["unit"].array<double>();
    const Span<uint8_t> sent = own["sent"] ? own["sent"].array<uint8_t>(expected.size) : Span<uint8_t>{};
    sound(unit.size || !expected.size, "cases");
    Measured found{};
    for (int64_t k = 0; k < expected.size; k++) {
      const double error = std::abs(outputs[k] - expected[k]) / unit[k % unit.size];
      found[LARGEST_ERROR] = error == error ? std::max(found[LARGEST_ERROR], error) : INFINITY;
      found[MEAN_ERROR] += error / expected.size, found[FLIPPED] += (outputs[k] > 0) != (expected[k] > 0);
      if (sent.size && (outputs[k] > 0) != sent[k]) found[WRONG_BITS] += 1. / sent.size, found[WRONG_WORDS] = 1;
    }
    return found;
  }

  void judge(const Node& golden, const std::vector<Measured>& found) {
    static constexpr const char* NAMES[] = {"the largest error", "the mean error", "the number of flipped decisions",
                                            "the bit error rate", "the frame error rate"};
    const auto complain = [&](const char* what, double value, double limit, int64_t worst) {
      const std::string name(cases[worst]["name"].text());
      char text[400];
      std::snprintf(text, sizeof text, "%s is %.3g, over the limit %.3g; the worst case is %.200s", what, value, limit,
                    name.c_str());
      if (complaint.empty()) complaint = text;
    };
    for (size_t k = 0; k < found.size(); k++)
      if (!std::isfinite(found[k][LARGEST_ERROR]) && complaint.empty())
        complaint = "the network gave NaN or infinity for " + std::string(cases[k]["name"].text().substr(0, 200));
    for (const Node& rule : golden["rules"].list()) {
      const int64_t which = rule["measure"].whole(0, MEASURES - 1);
      const Span<int32_t> own = rule["cases"].array<int32_t>();
      sound(own.size, "rules");
      int32_t worst = own[0];
      double sum = 0;
      for (const int32_t k : own) {
        sound(size_t(k) < found.size(), "rules");
        sum += found[k][which], worst = found[k][which] > found[worst][which] ? k : worst;
      }
      const double value = which == LARGEST_ERROR ? found[worst][which] : sum / own.size, limit = rule["limit"].real();
      if (!(value <= limit)) complain(NAMES[which], value, limit, worst);
    }
  }
};
