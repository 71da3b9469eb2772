// Reads what runtime/program/document.py writes: a tree in MessagePack, and the arrays that it points to.
//
// Nothing in it is trusted. Whoever reads a value names the type and the range that it must have.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <vector>

#include "errors.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "arrays are read where they lie");

template <class T>
struct Span {
  const T* data = nullptr;
  int64_t size = 0;

  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  const T& operator[](int64_t k) const { return data[k]; }
  operator std::vector<T>() const { return {begin(), end()}; }
};

class Node {
 public:
  // The bytes start at a multiple of 8, and outlive the nodes.
  static Node of(Span<char> document) {
    uint64_t length = 0;
    sound(document.size >= 8, "length");
    std::memcpy(&length, document.data, 8);
    sound(length <= uint64_t(document.size - 8), "length");
    Reader reader{document.data + 8, document.data + 8 + length};
    return read(reader, {reader.end, document.end() - reader.end}, "contents", 0);
  }

  // An entry that is absent is nil.
  explicit operator bool() const { return kind != NIL; }

  const Node& operator[](const char* key) const {
    static const Node absent;
    sound(kind == MAP, name);
    for (size_t k = 0; k < parts.size(); k += 2)
      if (parts[k].bytes == key) return parts[k + 1];
    return absent;
  }

  int64_t whole(int64_t least = 0, int64_t most = INT32_MAX) const {
    return sound(kind == WHOLE && least <= integer && integer <= most, name), integer;
  }
  int64_t whole_or(int64_t otherwise, int64_t least = 0, int64_t most = INT32_MAX) const {
    return *this ? whole(least, most) : otherwise;
  }
  bool truth() const { return whole_or(0, 0, 1); }
  double real() const { return kind == REAL ? number : whole(INT64_MIN, INT64_MAX); }
  std::string_view text() const { return sound(kind == TEXT, name), bytes; }
  const std::vector<Node>& list() const { return sound(kind == LIST || kind == NIL, name), parts; }

  template <class T>
  Span<T> array() const {
    if (kind == NIL) return {};
    const bool aligned = uintptr_t(bytes.data()) % sizeof(T) == 0 && bytes.size() % sizeof(T) == 0;
    sound(kind == ARRAY && integer == code_of<T>() && aligned && bytes.size() / sizeof(T) <= INT32_MAX, name);
    return {reinterpret_cast<const T*>(bytes.data()), int64_t(bytes.size() / sizeof(T))};
  }
  template <class T>
  Span<T> array(int64_t size) const {
    const Span<T> found = array<T>();
    return sound(found.size == size, name), found;
  }

 private:
  enum Kind { NIL, WHOLE, REAL, TEXT, ARRAY, LIST, MAP } kind = NIL;
  int64_t integer = 0;  // For an array, its type's code.
  double number = 0;
  std::string_view bytes;
  std::vector<Node> parts;  // For a map, each key and then its value.
  char name[24] = "entries";  // Its key, for a message.

  // As in Python's module struct.
  template <class T>
  static constexpr char code_of() {
    if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? 'f' : 'd';
    else return sizeof(T) == 1 ? 'B' : sizeof(T) == 4 ? 'i' : 'q';
  }

  struct Reader {
    const char *next, *end;

    std::string_view take(uint64_t count) {
      sound(count <= uint64_t(end - next), "contents");
      return next += count, std::string_view(next - count, count);
    }
    uint64_t big_endian(int count) {
      uint64_t value = 0;
      for (const unsigned char byte : take(count)) value = value << 8 | byte;
      return value;
    }
  };

  static Node read(Reader& reader, Span<char> arrays, std::string_view name, int depth) {
    Node node;
    node.name[name.copy(node.name, sizeof node.name - 1)] = 0;
    const int tag = reader.big_endian(1);
    const auto within = [&](int first, int last) { return first <= tag && tag <= last; };
    if (tag == 0xc0) return node;
    if (within(0x00, 0x7f) || within(0xe0, 0xff) || within(0xc2, 0xc3)) {
      node.kind = WHOLE, node.integer = within(0xc2, 0xc3) ? tag & 1 : int8_t(tag);
    } else if (within(0xcc, 0xd3)) {
      const int size = 1 << tag % 4, unused = within(0xd0, 0xd3) ? 64 - 8 * size : 0;
      node.kind = WHOLE, node.integer = int64_t(reader.big_endian(size) << unused) >> unused;
    } else if (tag == 0xcb) {
      const uint64_t bits = reader.big_endian(8);
      node.kind = REAL, std::memcpy(&node.number, &bits, 8);
    } else if (within(0xa0, 0xbf) || within(0xd9, 0xdb)) {
      node.kind = TEXT, node.bytes = reader.take(tag < 0xc0 ? tag % 32 : reader.big_endian(1 << (tag - 0xd9)));
    } else if (tag == 0xd8) {
      node.kind = ARRAY, node.integer = reader.big_endian(1);
      const uint64_t start = reader.big_endian(8), size = reader.big_endian(8);
      sound(start <= uint64_t(arrays.size) && size <= arrays.size - start, node.name);
      node.bytes = {arrays.data + start, size};
    } else {
      sound((within(0x80, 0x9f) || within(0xdc, 0xdf)) && depth < 16, node.name);
      node.kind = within(0x80, 0x8f) || within(0xde, 0xdf) ? MAP : LIST;
      for (uint64_t left = tag < 0xa0 ? tag % 16 : reader.big_endian(2 << tag % 2); left; left--) {
        if (node.kind == MAP) name = node.parts.emplace_back(read(reader, arrays, name, depth + 1)).text();
        node.parts.push_back(read(reader, arrays, name, depth + 1));
      }
    }
    return node;
  }
};

// A copy of a document, with its tree.
class Document {
 public:
  explicit Document(Span<char> bytes) : memory(bytes.size / 8 + 1) {
    std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(memory.data()));
    root = Node::of({reinterpret_cast<const char*>(memory.data()), bytes.size});
  }
  Document(const Document&) = delete;

  Node root;

 private:
  std::vector<uint64_t> memory;
};
