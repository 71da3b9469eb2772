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
  int64_t rows = 0;  // Of one value each.

  int32_t operator[](int64_t k) const { return static_cast<const int32_t*>(data)[k]; }
};

// The lengths of an item's named axes. In a list of axes, one is a length, or -1 - k for the k-th of these.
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

// One item's inputs, of which the first is its sizes; and the room for all its results in turn.
// runtime/backends/native/cpu/machine.py declares it too.
struct Job {
  const Table* inputs;
  int64_t count;
  float* out;
  int64_t size;

  Sizes sizes() const { return {inputs[0]}; }
};

// The memory of a job. It keeps its room from item to item.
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

  // So that it can hold whatever the other can. Returns its bytes.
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
  static constexpr std::chrono::milliseconds INTERVAL{100};  // Taking Python's lock from a busy thread costs 5.
  const Ask ask;
  void* const context;
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point due = started + INTERVAL;
  std::atomic<bool> raised{false};
};

// Words for the decoder that contains sum-product.
struct Received {
  const float* llr;
  const float* messages;  // If not null, each word has one round, from these. There is one for each edge.
  float* out;
  int64_t count;
  uint8_t* holds = nullptr;  // For each word, whether its checks do. A runner that does not know leaves it as it is.
};

// A network on a device. It takes either jobs or words, from any number of threads at once.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(Span<Job>, Watch&) { sound(false, "task"); }
  virtual void decode(const Received&) { sound(false, "task"); }

  int64_t batch = 1;               // So many items in a run keep the device busy.
  bool has_a_path_for_one = true;  // Whether a single item runs otherwise than one among several.
  int64_t bits = 0, edges = 0;     // Of a decoder's code.
  // In all its runs so far, for the benchmark. A decoder's work is its rounds, and any other's its multiply-adds.
  std::atomic<int64_t> work{0}, nanoseconds{0};
};

constexpr size_t LARGEST_KEPT = 64 << 20;  // Of working memory. One huge item must not hold its own for good.

// Working memory, of which each call under way has its own.
template <class T>
class Pool {
 public:
  // What fails in the work is dropped, since it may be in any state. So is what the work does not return true for.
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
