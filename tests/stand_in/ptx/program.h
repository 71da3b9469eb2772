// A kernel's PTX, as Triton writes it, turned into a list of instructions.
#pragma once
#include <cstdint>
#include <map>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace ptx {

// On a GPU this would be a crash, or undefined.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr uint64_t SHARED_START = 1024;  // The driver keeps the first kilobyte of shared memory.

// A register, a {list} of them, an [address + offset] or a label. Numbers and parameters are registers too.
struct Operand {
  std::vector<int> registers;
  int64_t offset = 0;  // For a label, the instruction that it marks.
};

struct Warp;
struct Instruction;
using Effect = void (*)(Warp&, const Instruction&);

struct Instruction {
  Effect effect;
  int guard = -1;  // The register in "@%p1", if any.
  bool negated = false;
  std::vector<Operand> operands;
  std::string opcode, text;
};

// By the whole opcode, so that an unknown modifier is an unknown instruction.
using InstructionSet = std::map<std::string, Effect>;

class Program {
 public:
  std::string name;
  int threads = 0;
  std::vector<Instruction> code;
  std::map<std::string, int> registers;
  std::map<int, uint64_t> numbers;              // The registers that hold a constant.
  std::vector<std::pair<int, int>> parameters;  // Each one's register, and its size in bytes.

  Program(const std::string& text, const InstructionSet& known) {
    std::istringstream lines(text);
    std::smatch found;
    static const std::regex entry(R"(\.entry (\w+))"), parameter(R"(^\.param \.[a-z](\d+) .*?(\w+),?$)");
    for (std::string line; std::getline(lines, line);) {
      line = trimmed(line.substr(0, line.find("//")));
      if (line.starts_with("$L__func_end")) break;
      if (line.starts_with(".reqntid")) {
        threads = std::stoi(line.substr(8));
      } else if (line.starts_with('.')) {
        if (std::regex_search(line, found, entry)) name = found[1];
        if (std::regex_search(line, found, parameter)) parameters.push_back({add(found[2]), std::stoi(found[1]) / 8});
      } else if (line.ends_with(':')) {
        labels[line.substr(0, line.size() - 1)] = code.size();
      } else if (line.size() > 1) {  // Not a lone bracket.
        for (const std::string& statement : split(line, ';')) code.push_back(parse(statement, known));
      }
    }
    if (!threads) throw Fault("the PTX does not say how many threads a block has");
    for (const auto& [at, label] : jumps) code[at].operands[0].offset = labels.at(label);
  }

 private:
  std::map<std::string, size_t> labels;
  std::map<size_t, std::string> jumps;

  Instruction parse(const std::string& statement, const InstructionSet& known) {
    Instruction parsed{.text = statement};
    std::istringstream words(statement);
    words >> parsed.opcode;
    if (parsed.opcode[0] == '@') {
      parsed.negated = parsed.opcode[1] == '!';
      parsed.guard = index(parsed.opcode.substr(1 + parsed.negated));
      words >> parsed.opcode;
    }
    if (!known.contains(parsed.opcode)) throw Fault("the simulator does not know the instruction " + parsed.opcode);
    parsed.effect = known.at(parsed.opcode);
    std::string rest;
    std::getline(words, rest);
    for (const std::string& part : split(rest, ',')) parsed.operands.push_back(operand(part));
    return parsed;
  }

  Operand operand(const std::string& text) {
    Operand found;
    const std::string inner = text.substr(1, text.size() - 2);
    if (text[0] == '$') {
      jumps[code.size()] = text;
    } else if (text[0] == '{') {
      for (const std::string& part : split(inner, ',')) found.registers.push_back(index(part));
    } else if (text[0] == '[') {
      const std::vector<std::string> parts = split(inner, '+');
      found = {{index(parts[0])}, parts.size() > 1 ? std::stoll(parts[1], nullptr, 0) : 0};
    } else {
      found.registers = {index(text)};
    }
    return found;
  }

  int index(const std::string& text) {
    if (registers.contains(text)) return registers[text];
    static const std::regex usual(R"(_|%(p|r|rs|rd)\d+|%tid\.x|%n?ctaid\.[xyz])"), number(R"(-?\d\w*)");
    if (text == "global_smem") {
      numbers[registers.size()] = SHARED_START;
    } else if (std::regex_match(text, number)) {
      const bool real = text.starts_with("0f");
      numbers[registers.size()] = std::stoull(text.substr(real ? 2 : 0), nullptr, real ? 16 : 0);
    } else if (!std::regex_match(text, usual)) {
      throw Fault("the simulator does not know the operand " + text);
    }
    return add(text);
  }

  int add(const std::string& text) { return registers.emplace(text, registers.size()).first->second; }

  static std::string trimmed(const std::string& text) {
    const size_t first = text.find_first_not_of(" \t");
    return first == text.npos ? "" : text.substr(first, text.find_last_not_of(" \t") + 1 - first);
  }

  // At each separator outside braces.
  static std::vector<std::string> split(const std::string& text, char separator) {
    std::vector<std::string> parts;
    std::string part;
    int depth = 0;
    for (char letter : text + separator) {
      depth += (letter == '{') - (letter == '}');
      if (letter != separator || depth) {
        part += letter;
      } else if (part = trimmed(part); !part.empty()) {
        parts.push_back(std::exchange(part, ""));
      }
    }
    return parts;
  }
};

}  // namespace ptx
