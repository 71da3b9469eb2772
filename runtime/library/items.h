// An item as a program takes it, and what runs programs.
#pragma once
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "document.h"

// An input of an item, or a list of rows: 32-bit values, with no padding.
struct Table {
  const void* data = nullptr;
  int64_t rows = 0;  // The number of values.

  int32_t operator[](int64_t k) const { return static_cast<const int32_t*>(data)[k]; }
};

// The lengths of an item's named axes. In a list of axes, an entry is a fixed length, or -1 - k for the k-th of these.
struct Sizes {
  Table named;

  int64_t operator()(int64_t axis) const {
    return axis >= 0 ? axis : (sound(-1 - axis < named.rows, "axes"), named[-1 - axis]);
  }

  int64_t rows(const std::vector<int32_t>& axes, int64_t each = 1) const {
    for (const int32_t axis : axes)
      if ((each *= (*this)(axis)) > INT32_MAX) throw std::bad_alloc();
    return each;
  }
};

// One item's inputs, and the room for all its results in turn. The first input holds the item's sizes.
// runtime/backends/native/cpu/machine.py declares it too.
struct Job {
  const Table* inputs;
  int64_t count;
  float* out;
  int64_t size;

  Sizes sizes() const { return {inputs[0]}; }
};

// The memory behind a job. It is reused from item to item.
struct Encoded {
  struct Tensor {
    std::vector<float> reals;
    std::vector<int32_t> wholes;
  };
  std::vector<int32_t> sizes;
  std::vector<Tensor> tensors;
  std::vector<double> offsets;  // What the host adds to each column of the network's outputs.
  std::vector<float> out;

  Job job(int64_t outputs) {
    out.resize(outputs), tables.assign(1, {sizes.data(), int64_t(sizes.size())});
    for (const auto& [reals, wholes] : tensors)
      tables.push_back(reals.empty() ? Table{wholes.data(), int64_t(wholes.size())}
                                     : Table{reals.data(), int64_t(reals.size())});
    return {tables.data(), int64_t(tables.size()), out.data(), outputs};
  }

  // Reserves as much memory as `other` has. Returns its bytes.
  size_t grow_to(const Encoded& other) {
    const auto grow = [](auto& own, const auto& theirs) {
      return own.reserve(theirs.capacity()), own.capacity() * sizeof own[0];
    };
    size_t bytes = grow(sizes, other.sizes) + grow(offsets, other.offsets) + grow(out, other.out);
    tensors.resize(std::max(tensors.size(), other.tensors.size())), grow(tables, other.tables);
    for (size_t k = 0; k < other.tensors.size(); k++)
      bytes += grow(tensors[k].reals, other.tensors[k].reals) + grow(tensors[k].wholes, other.tensors[k].wholes);
    return bytes;
  }

 private:
  std::vector<Table> tables;
};

// Lets a caller end a long call, as Python does on Ctrl-C. Only the caller's own thread asks.
class Watch {
 public:
  using Clock = std::chrono::steady_clock;
  using Ask = bool (*)(void*);
  const Clock::time_point started = Clock::now();

  explicit Watch(Ask ask = nullptr, void* context = nullptr) : ask(ask), context(context) {}

  bool interrupted() {
    if (ask && !raised && std::this_thread::get_id() == caller && Clock::now() > due)
      raised = ask(context), due = Clock::now() + INTERVAL;
    return raised;
  }

  void check() {
    if (interrupted()) fail(GK_BROKE_OFF, "the call was interrupted");
  }

 private:
  static constexpr std::chrono::milliseconds INTERVAL{100};  // Taking the GIL from a busy thread costs 5 ms.
  const Ask ask;
  void* const context;
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point due = started + INTERVAL;
  std::atomic<bool> raised{false};
};

// Words for the decoder that contains sum-product.
struct Received {
  const float* llr;
  const float* messages;  // If not null, each word gets one round, which starts from these messages, one an edge.
  float* out;
  int64_t count;
  uint8_t* holds = nullptr;  // Gets whether each word's checks hold. A runner that cannot tell leaves it alone.
};

// A network on a device. It takes either jobs or words, from any number of threads at once.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(Span<Job>, Watch&) { sound(false, "task"); }
  virtual void decode(const Received&) { sound(false, "task"); }

  int64_t batch = 1;               // The items in a run that keep the device busy.
  bool has_a_path_for_one = true;  // Whether a single item takes a different path from a batch.
  int64_t bits = 0, edges = 0;     // The size of a decoder's code.
  // Totals for the benchmark. Work is counted in rounds for a decoder, and otherwise in multiply-adds.
  std::atomic<int64_t> work{0}, nanoseconds{0};
};

constexpr size_t LARGEST_KEPT = 64 << 20;  // Larger working memory is freed after its call.

// Lends working memory, so that each concurrent call has its own.
template <class T>
class Pool {
 public:
  // The memory is kept only if `work` returns true. If `work` throws, the memory may be in any state, and is dropped.
  template <class Make, class Work>
  void lend(const Make& make, const Work& work) {
    std::unique_ptr<T> own;
    if (std::lock_guard lock(in_use); !spares.empty()) own = std::move(spares.back()), spares.pop_back();
    if (!own) own = make();
    if (!work(*own)) return;
    std::lock_guard lock(in_use);
    spares.push_back(std::move(own));
  }

 private:
  std::mutex in_use;
  std::vector<std::unique_ptr<T>> spares;
};
