// The stand-in's state, and the rules that every call to the driver must keep.
#pragma once
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "cubin.h"
#include "ptx/simulator.h"

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  LAUNCH_FAILED = 719,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
};

struct Refusal {
  Status status;
  std::string why;
};

inline void require(bool fine, Status status, const char* why) {
  if (!fine) throw Refusal{status, why};
}

// A test may change these. ../driver.py has the same fields.
struct Settings {
  int present = 1, major = 9, minor = 0, version = 13010;
  int runs_kernels = 1;
  int keeps_a_log = 0;
  int failing_call = 0;  // The one of this number in the log fails.
  char name[64] = "graphkiln stand-in";
};

struct Module {
  Cubin cubin;
  ptx::Kernel kernel{cubin.ptx};
  uint32_t most_shared = 48 << 10;  // Until it asks for more.
};

// Work runs only when its stream is synchronised, and reads whatever memory holds by then.
using Work = std::vector<std::function<void()>>;

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capture {
  CaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  Work work;
  bool broken = false;
};

struct Stream {
  Work queue;
  std::optional<Capture> capture;

  void submit(const Work& work) {
    require(!capture || !capture->broken, CAPTURE_INVALIDATED, "the capture was broken by an earlier call");
    Work& to = capture ? capture->work : queue;
    to.insert(to.end(), work.begin(), work.end());
  }
};

using Handle = uint64_t;

template <class T>
struct Table : std::map<Handle, std::shared_ptr<T>> {
  Handle add(std::shared_ptr<T> object) {
    static Handle last = 0x1000;  // The first few stand for default streams.
    return this->emplace(last += 16, std::move(object)).first->first;
  }

  const std::shared_ptr<T>& operator[](Handle handle) const {
    require(this->contains(handle), INVALID_HANDLE, "the handle is destroyed, or is the default stream's");
    return this->at(handle);
  }

  void destroy(Handle handle) { require(this->erase(handle), INVALID_HANDLE, "it is destroyed already"); }
};

struct Device {
  Settings settings;
  int retained = 0;
  ptx::Regions memory;
  std::set<uint64_t> pinned;  // The starts of those regions that are the host's.
  Table<Stream> streams;
  Table<Work> graphs, executables;
  Table<Module> modules;
  std::vector<std::string> calls, launches;  // The log; each entry is JSON.
  std::string fault;                         // The last one.

  bool is_pinned(uint64_t address, size_t bytes) const {
    const ptx::Region* region = memory.holding(address, bytes);
    return region && pinned.contains(region->start());
  }
};

inline Device& device = *new Device;  // It outlives whatever is freed at exit.
inline std::mutex device_in_use;
inline thread_local int contexts_pushed = 0;
inline thread_local CaptureMode capture_mode = GLOBAL;

// Allocating, freeing and waiting break a capture, by the rule that cuThreadExchangeStreamCaptureMode documents.
inline void require_no_capture_at_risk() {
  for (auto& [handle, stream] : device.streams) {
    if (!stream->capture || stream->capture->mode == RELAXED || capture_mode == RELAXED) continue;
    Capture& capture = *stream->capture;
    if (capture.thread == std::this_thread::get_id() || (capture.mode == GLOBAL && capture_mode == GLOBAL)) {
      capture.broken = true;
      throw Refusal{CAPTURE_UNSUPPORTED, "it is not allowed during a capture"};
    }
  }
}

struct KernelLaunch {
  std::weak_ptr<Module> loaded;
  ptx::Grid grid;
  uint32_t shared_bytes;
  std::vector<uint64_t> arguments;
  bool starts_early;  // While the launch before it is still running.

  void operator()() const {
    if (!device.settings.runs_kernels) return;
    static std::mutex simulating;
    static uint32_t launches = 0;
    static thread_local uint32_t horizon = 1;
    const std::lock_guard turn(simulating);
    const std::shared_ptr<Module> module = loaded.lock();
    require(bool(module), LAUNCH_FAILED, "the kernel's module is unloaded");
    const ptx::Regions memory = (std::lock_guard(device_in_use), device.memory);
    require(++launches <= ptx::Stamp::MOST_LAUNCHES, LAUNCH_FAILED, "the simulator cannot count more launches");
    ptx::Launch launch{memory, launches, starts_early ? horizon : launches};
    try {
      module->kernel.run(launch, grid, shared_bytes, arguments);
    } catch (const ptx::Fault& fault) {
      throw Refusal{LAUNCH_FAILED, "in the kernel " + module->kernel.program.name + ": " + fault.what()};
    }
    horizon = launch.next_horizon;
    if (const std::lock_guard lock(device_in_use); device.settings.keeps_a_log)
      device.launches.push_back(described(*module, launch.counts));
  }

 private:
  std::string described(const Module& module, const ptx::Counts& counts) const {
    std::ostringstream json;
    json << R"({"kernel": ")" << module.kernel.program.name << R"(", "blocks": )" << grid[0] * grid[1] * grid[2]
         << R"(, "threads": )" << module.kernel.program.threads << R"(, "shared_bytes": )" << shared_bytes
         << R"(, "registers": )" << module.cubin.registers << R"(, "stack_bytes": )" << module.cubin.stack_bytes
         << R"(, "instructions": )" << counts.instructions << R"(, "barriers": )" << counts.barriers
         << R"(, "global_loads": )" << counts.global_loads << "}";
    return json.str();
  }
};
