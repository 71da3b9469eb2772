// What the stand-in reads from machine code. Triton compiles with line numbers, so a cubin holds its own PTX.
#pragma once
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>

#include "ptx/program.h"

struct Cubin {
  std::string ptx;
  int architecture;
  uint32_t registers = 0, stack_bytes = 0;  // For each thread, as ptxas gave them out. What spills goes to the stack.

  explicit Cubin(const char* image) {
    if (std::memcmp(image, ELFMAG, SELFMAG)) throw ptx::Fault("the module is no cubin");
    ptx = section(image, ".nv_debug_ptx_txt");
    std::ranges::replace(ptx, '\0', '\n');
    architecture = std::stoi(ptx.substr(ptx.find(".target sm_") + 11));
    struct Attribute {
      uint8_t format, kind;
      uint16_t bytes;  // That follow, if the format is SIZED.
      uint32_t function, value;
    };
    constexpr uint8_t SIZED = 4, FRAME_SIZE = 0x11, REGISTER_COUNT = 0x2F;
    for (std::string_view rest = section(image, ".nv.info"); !rest.empty();) {
      Attribute attribute{};
      rest.copy(reinterpret_cast<char*>(&attribute), sizeof attribute);
      if (attribute.kind == REGISTER_COUNT) registers = attribute.value;
      if (attribute.kind == FRAME_SIZE) stack_bytes = attribute.value;
      rest.remove_prefix(4 + (attribute.format == SIZED ? attribute.bytes : 0));
    }
  }

 private:
  static std::string_view section(const char* image, const std::string& name) {
    const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
    const auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff);
    for (int k = 0; k < header.e_shnum; k++)
      if (name == image + sections[header.e_shstrndx].sh_offset + sections[k].sh_name)
        return {image + sections[k].sh_offset, sections[k].sh_size};
    throw ptx::Fault("the cubin has no section " + name);
  }
};
