// A packed file, as export/packed/packing.py writes it. Numbers in the header are little-endian.
//
//   16 bytes   "graphkiln packed"
//   4 bytes    the format version
//   4 bytes    the CRC-32 of the document
//   8 bytes    the length of the document
//   the rest   the document, in the layout of runtime/program/document.py
//
// The document's tree has these keys:
//
//   task, input_names, output_names, members, probabilities   the encoding, and how outputs become answers
//   cpu                     the calls of the CPU kernels, and the weights in float32
//   gpus, gpu_first         each architecture's machine code, weights and launches; whether the GPU is the default
//   golden, few             all golden cases, and the few that gk_open tries, each with the rules that they must meet
//   name, precision, json   what gk_describe gives
//   about                   the bundle's manifest, for Python
#pragma once
#include <sys/stat.h>

#include <cerrno>
#include <memory>
#include <string>
#include <system_error>

#include "document.h"
#include "pages.h"

// zlib's CRC-32, sixteen bytes a step.
inline uint32_t crc32_of(Span<char> bytes) {
  static const auto tables = [] {
    struct {
      uint32_t of[16][256];
    } found;
    for (uint32_t k = 0; k < 16 * 256; k++) {
      uint32_t x = k < 256 ? k : found.of[k / 256 - 1][k % 256];
      for (int bit = 0; bit < 8; bit++) x = x >> 1 ^ (x & 1 ? 0xedb88320 : 0);
      found.of[k / 256][k % 256] = x;
    }
    return found;
  }();
  uint32_t crc = ~0u;
  const char* next = bytes.data;
  for (uint32_t words[4]; bytes.end() - next >= 16; next += 16) {
    std::memcpy(words, next, 16), words[0] ^= crc, crc = 0;
#pragma GCC unroll 16
    for (int k = 15; k >= 0; k--) crc ^= tables.of[15 - k][words[k / 4] >> 8 * (k % 4) & 255];
  }
  for (; next < bytes.end(); next++) crc = crc >> 8 ^ tables.of[0][(crc ^ uint8_t(*next)) & 255];
  return ~crc;
}

// The file is read into memory. If it were mapped, overwriting it in place would crash the process.
class PackedFile {
 public:
  static constexpr uint32_t VERSION = 1;
  struct Header {
    char magic[16];
    uint32_t version, crc;  // The CRC and the length cover all that follows the header.
    uint64_t length;
  } header{};
  Node root;

  explicit PackedFile(const char* path) {
    struct stat found;
    REQUIRE(!stat(path, &found), "%s; check the path", std::generic_category().message(errno).c_str());
    REQUIRE(S_ISREG(found.st_mode), "it is no file; `graphkiln pack` makes one of a bundle");
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path, "rbe"), std::fclose);
    REQUIRE(file, "%s; check its permissions", std::generic_category().message(errno).c_str());
    const bool whole = std::fread(&header, sizeof header, 1, file.get());
    REQUIRE(!std::memcmp(header.magic, "graphkiln packed", 16),
            "it is not a file that `graphkiln pack` wrote; check the path");
    REQUIRE(header.version <= VERSION, "it has format version %u, and this graphkiln reads up to %u; upgrade graphkiln",
            header.version, VERSION);
    const char* const damaged = "it is truncated or altered; copy it again, or pack it anew";
    REQUIRE(whole && header.version && header.length == uint64_t(found.st_size) - sizeof header, "%s", damaged);
    memory.reset(new uint64_t[header.length / 8 + 1]), map_at_once(memory.get(), header.length);
    const Span<char> bytes{reinterpret_cast<char*>(memory.get()), int64_t(header.length)};
    REQUIRE(std::fread(memory.get(), 1, bytes.size, file.get()) == header.length && crc32_of(bytes) == header.crc, "%s",
            damaged);
    root = Node::of(bytes);
  }

 private:
  std::unique_ptr<uint64_t[]> memory;
};
