// The CUDA driver, which is opened at run time. Its functions are those of CUDA 12.0, and every status is checked.
#pragma once
#include <dlfcn.h>

#include <functional>
#include <string>

#include "library/items.h"

namespace cuda {

using Handle = void*;
using Address = uint64_t;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

constexpr int MAJOR = 75, MINOR = 76, MOST_SHARED_BYTES = 8, STARTS_EARLY = 6, NON_BLOCKING = 1;
constexpr int THREAD_LOCAL = 1, RELAXED = 2;  // The modes of a capture.

template <class... Arguments>
class Function {
 public:
  int (*unchecked)(Arguments...) = nullptr;

  Function(const char* name) : name(name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) fail(GK_UNAVAILABLE, "no NVIDIA GPU driver was found; use a machine with a GPU and its driver");
    const auto find =
        reinterpret_cast<int (*)(const char*, void*, int, uint64_t, int*)>(dlsym(library, "cuGetProcAddress_v2"));
    if (!find || find(name, &unchecked, 12000, 0, nullptr) || !unchecked)
      fail(GK_UNAVAILABLE, "the NVIDIA driver lacks %s; upgrade it to one for CUDA 12 or later", name);
  }

  void operator()(Arguments... arguments) const {
    if (const int status = unchecked(arguments...))
      fail(GK_UNAVAILABLE, "CUDA's %s failed with error %d", name, status);
  }

 private:
  const char* name;
};

// GPU 0. CUDA_VISIBLE_DEVICES chooses which one that is.
struct Driver {
  const Function<unsigned> init{"cuInit"};
  const Function<int*, int> get_device{"cuDeviceGet"};
  const Function<char*, int, int> get_name{"cuDeviceGetName"};
  const Function<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  const Function<Handle*, int> retain{"cuDevicePrimaryCtxRetain"};
  const Function<int> release{"cuDevicePrimaryCtxRelease"};
  const Function<Handle> push{"cuCtxPushCurrent"};
  const Function<Handle*> pop{"cuCtxPopCurrent"};
  const Function<int*> exchange_mode{"cuThreadExchangeStreamCaptureMode"};
  const Function<Address*, size_t> allocate{"cuMemAlloc"};
  const Function<Address> free{"cuMemFree"};
  const Function<void**, size_t, unsigned> pin{"cuMemHostAlloc"};
  const Function<void*> unpin{"cuMemFreeHost"};
  const Function<Address, const void*, size_t, Handle> upload{"cuMemcpyHtoDAsync"};
  const Function<Handle*, unsigned> create_stream{"cuStreamCreate"};
  const Function<Handle> destroy_stream{"cuStreamDestroy"}, synchronise{"cuStreamSynchronize"};
  const Function<Handle, int> begin_capture{"cuStreamBeginCapture"};
  const Function<Handle, Handle*> end_capture{"cuStreamEndCapture"};
  const Function<Handle*, Handle, unsigned long long> instantiate{"cuGraphInstantiateWithFlags"};
  const Function<Handle> destroy_graph{"cuGraphDestroy"}, destroy_executable{"cuGraphExecDestroy"};
  const Function<Handle, Handle> launch_graph{"cuGraphLaunch"};
  const Function<Handle*, const void*> load{"cuModuleLoadData"};
  const Function<Handle> unload{"cuModuleUnload"};
  const Function<Handle*, Handle, const char*> get_function{"cuModuleGetFunction"};
  const Function<Handle, int, int> set_attribute{"cuFuncSetAttribute"};
  const Function<const LaunchConfig*, Handle, void**, void**> launch{"cuLaunchKernelEx"};

  int device = 0, architecture = 0;
  char name[256] = "";

  Driver() {
    if (const int status = init.unchecked(0))
      fail(GK_UNAVAILABLE,
           "the NVIDIA driver sees no usable GPU (CUDA error %d); check nvidia-smi and CUDA_VISIBLE_DEVICES", status);
    int major = 0, minor = 0;
    get_device(&device, 0), get_name(name, sizeof name - 1, device);
    get_attribute(&major, MAJOR, device), get_attribute(&minor, MINOR, device);
    architecture = 10 * major + minor;
  }

  bool is_stand_in() const { return !std::strcmp(name, "graphkiln stand-in"); }
};

// A share of the device's primary context, which TensorRT and PyTorch use too.
class Context {
 public:
  const Driver driver;

  explicit Context(const Driver& driver) : driver(driver) { driver.retain(&handle, driver.device); }
  Context(const Context&) = delete;
  ~Context() { driver.release.unchecked(driver.device); }

  // While it lives, the context is current in this thread, and no call breaks another thread's capture.
  class Current {
   public:
    explicit Current(const Context& context) : driver(context.driver) {
      driver.push(context.handle), driver.exchange_mode.unchecked(&mode);
    }
    ~Current() {
      Handle popped;
      driver.exchange_mode.unchecked(&mode), driver.pop.unchecked(&popped);
    }

   private:
    const Driver& driver;
    int mode = RELAXED;
  };

 private:
  Handle handle = nullptr;
};

// A stream, and what has been made for it. All is freed with it, once the stream is idle.
class Lane {
 public:
  Handle stream = nullptr;

  explicit Lane(const Context& context) : context(context), driver(context.driver) {
    const Context::Current current(context);
    driver.create_stream(&stream, NON_BLOCKING);
  }
  Lane(const Lane&) = delete;
  ~Lane() try {
    const Context::Current current(context);
    driver.synchronise.unchecked(stream);
    for (auto undo = owned.rbegin(); undo != owned.rend(); undo++) (*undo)();
    driver.destroy_stream.unchecked(stream);
  } catch (const Failure&) {
    return;  // The driver has shut down, and has taken all with it.
  }

  // The methods below need the context to be current.

  Address allocate(size_t bytes) { return own<Address>(driver.allocate, driver.free, std::max<size_t>(1, bytes)); }

  // Memory of the host, which the GPU reaches at the same address.
  void* pin(size_t bytes) { return own<void*>(driver.pin, driver.unpin, bytes, 0u); }

  Handle load(const void* code) { return own<Handle>(driver.load, driver.unload, code); }

  // What the work enqueues, as a CUDA graph.
  template <class Work>
  Handle capture(const Work& work) {
    struct Graph {
      const Driver& driver;
      Handle handle = nullptr;
      ~Graph() { handle && driver.destroy_graph.unchecked(handle); }
    } graph{driver};
    driver.begin_capture(stream, THREAD_LOCAL);
    try {
      work();
    } catch (const std::exception&) {
      driver.end_capture.unchecked(stream, &graph.handle);  // Or the stream would stay unusable.
      throw;
    }
    driver.end_capture(stream, &graph.handle);
    return own<Handle>(driver.instantiate, driver.destroy_executable, graph.handle, 0ull);
  }

 private:
  const Context& context;
  const Driver& driver;
  std::vector<std::function<void()>> owned;

  template <class T, class Make, class... Arguments>
  T own(const Make& make, const Function<T>& undo, Arguments... arguments) {
    T made{};
    make(&made, arguments...);
    return owned.push_back([&undo, made] { undo.unchecked(made); }), made;
  }
};

}  // namespace cuda
