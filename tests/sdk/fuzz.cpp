// libFuzzer's target, for `make fuzz`. An input is a packed file. Its checksum is mended, or it would get no further.
#include <sys/mman.h>
#include <unistd.h>

#include "golden_calls.h"

extern "C" int gk_internal_open_unchecked(const char*, const gk_options*, gk_model**);

// A file may ask for any amount of memory. Here that runs out early, so that each input is quick.
static thread_local size_t most_bytes = SIZE_MAX;

extern "C" int __real_posix_memalign(void**, size_t, size_t);
extern "C" int __wrap_posix_memalign(void** found, size_t alignment, size_t size) {
  return size > most_bytes ? ENOMEM : __real_posix_memalign(found, alignment, size);
}
void* operator new(size_t size) { return size > most_bytes ? throw std::bad_alloc() : std::malloc(size); }
void* operator new[](size_t size) { return operator new(size); }
void* operator new(size_t size, const std::nothrow_t&) noexcept { return std::malloc(size); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t) noexcept { std::free(memory); }

static int checked(int status) {
  if (status == GK_BUG) std::fprintf(stderr, "%s\n", gk_error()), std::abort();
  return status;
}

static void open_and_call(const uint8_t* data, size_t size) {
  static const int file = memfd_create("model", 0);
  static const std::string path = "/proc/self/fd/" + std::to_string(file);
  std::vector<char> bytes(data, data + size);
  if (PackedFile::Header header; size >= sizeof header) {
    std::memcpy(&header, data, sizeof header);
    header.length = size - sizeof header, header.crc = crc32_of({bytes.data() + sizeof header, int64_t(header.length)});
    std::memcpy(bytes.data(), &header, sizeof header);
  }
  if (ftruncate(file, size) || pwrite(file, bytes.data(), size, 0) != ssize_t(size)) std::abort();

  gk_model* model = nullptr;
  checked(gk_open(path.c_str(), nullptr, &model)), gk_close(model);
  // A model that its golden cases refuse would never reach the calls.
  const gk_options options{};
  if (checked(gk_internal_open_unchecked(path.c_str(), &options, &model))) return;
  try {
    const GoldenCalls golden(path.c_str(), model);
    static GoldenCalls::Answer answer;
    for (size_t k = 0; k < std::min<size_t>(golden.count, 3); k++) checked(golden.call(model, k, 2, answer));
  } catch (const std::exception&) {  // The cases themselves are damaged.
  }
  gk_close(model);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  most_bytes = 4 << 20, open_and_call(data, size), most_bytes = SIZE_MAX;
  return 0;
}
