// A libcuda.so.1 with no GPU behind it: the calls that graphkiln makes, held to the driver's rules.
// It explains each refusal on stderr. Fresh memory holds NaN.
#include <dlfcn.h>

#include <cstdio>

#include "device.h"

namespace {

enum Needs { NOTHING, A_CONTEXT, NO_CAPTURE };  // Each includes those before it.

Status refuse(const char* call, const Refusal& refusal) {
  const std::lock_guard lock(device_in_use);
  device.fault = call + (": " + refusal.why);
  if (refusal.status != NO_DEVICE) std::fprintf(stderr, "stand-in GPU: %s\n", device.fault.c_str());
  return refusal.status;
}

Status answer(const char* call, Needs needs, auto&& body) try {
  const std::lock_guard lock(device_in_use);
  require(device.settings.present, NO_DEVICE, "there is no GPU");
  if (device.settings.keeps_a_log) {
    device.calls.push_back('"' + std::string(call) + '"');
    require(int(device.calls.size()) != device.settings.failing_call, OUT_OF_MEMORY, "a test has made it fail");
  }
  require(needs < A_CONTEXT || (device.retained && contexts_pushed), INVALID_CONTEXT, "no context is current");
  if (needs == NO_CAPTURE) require_no_capture_at_risk();
  body();
  return SUCCESS;
} catch (const Refusal& refusal) {
  return refuse(call, refusal);
} catch (const ptx::Fault& fault) {
  return refuse(call, {INVALID_PTX, fault.what()});
} catch (const std::bad_alloc&) {
  return refuse(call, {OUT_OF_MEMORY, "the host is out of memory"});
}

constexpr Handle CONTEXT = 0x77;
thread_local std::optional<std::string> complaint;  // From the host function that this thread is running.

uint64_t allocate(size_t bytes) {
  require(bytes, INVALID_VALUE, "the size is 0");
  const ptx::Region region{bytes};
  if (device.settings.runs_kernels) std::memset(region.bytes.get(), 0xFF, bytes);
  return device.memory.emplace(region.start(), region).first->first;
}

void copy(uint64_t to, uint64_t from, size_t bytes, uint64_t host, Handle handle) {
  Stream& stream = *device.streams[handle];
  std::shared_ptr<std::string> staged;
  if (!device.is_pinned(host, bytes)) {  // The driver takes a copy of pageable memory at once.
    require(host == from && !stream.capture, INVALID_VALUE, "the host's memory is freed, too small or not pinned");
    staged = std::make_shared<std::string>(reinterpret_cast<const char*>(from), bytes);
  }
  stream.submit({[=] {
    const std::lock_guard lock(device_in_use);
    const bool held = device.memory.holding(to, bytes) && (staged || device.memory.holding(from, bytes));
    require(held, LAUNCH_FAILED, "a copy's memory is freed or out of bounds");
    std::memcpy(reinterpret_cast<void*>(to), staged ? staged->data() : reinterpret_cast<void*>(from), bytes);
  }});
}

uint32_t most_shared_memory() { return (device.settings.major == 9 ? 227 : 99) << 10; }

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  ptx::Grid grid, block;
  uint32_t shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

void launch(const LaunchConfig& config, const std::shared_ptr<Module>& module, void** parameters) {
  constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;
  const ptx::Program& program = module->kernel.program;
  const auto [x, y, z] = config.grid;
  require(x && y && z && y < 1 << 16 && z < 1 << 16, INVALID_VALUE, "the grid is empty or too large");
  require(config.block == ptx::Grid{uint32_t(program.threads), 1, 1}, INVALID_VALUE, "the block is not the kernel's");
  require(config.shared_bytes <= module->most_shared, INVALID_VALUE, "it has not opted in to so much shared memory");
  KernelLaunch work{module, config.grid, config.shared_bytes};
  for (const auto& [index, bytes] : program.parameters)
    std::memcpy(&work.arguments.emplace_back(), *parameters++, bytes);
  for (uint32_t k = 0; k < config.attribute_count; k++) {
    const bool known = config.attributes[k].id == PROGRAMMATIC_STREAM_SERIALIZATION && device.settings.major >= 9;
    require(known, INVALID_VALUE, "this GPU does not have that attribute of a launch");
    work.starts_early = config.attributes[k].value[0];
  }
  device.streams[config.stream]->submit({work});
}

std::string joined(const std::vector<std::string>& entries) {
  std::string list;
  for (const std::string& entry : entries) list += (list.empty() ? "" : ", ") + entry;
  return "[" + list + "]";
}

}  // namespace

#define CALL(needs, ...) { return answer(__func__, needs, [&] { __VA_ARGS__; }); }

#pragma GCC visibility push(default)
extern "C" {

// This is how cuda-bindings finds all the others.
Status cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* outcome) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(library, name == std::string("cuGetProcAddress") ? "cuGetProcAddress_v2" : name);
  if (outcome) *outcome = !*function;
  return SUCCESS;
}

// The device and its context.

Status cuInit(unsigned) CALL(NOTHING)
Status cuDriverGetVersion(int* version) CALL(NOTHING, *version = device.settings.version)
Status cuDeviceGet(int* found, int number) CALL(NOTHING, {
  require(!number, INVALID_VALUE, "there is one GPU"), *found = 0;
})
Status cuDeviceGetName(char* name, int room, int) CALL(NOTHING, std::snprintf(name, room, "%s", device.settings.name))

Status cuDeviceGetAttribute(int* value, int attribute, int) CALL(NOTHING, {
  constexpr int MAJOR = 75, MINOR = 76;
  require(attribute == MAJOR || attribute == MINOR, INVALID_VALUE, "the stand-in does not know that attribute");
  *value = attribute == MAJOR ? device.settings.major : device.settings.minor;
})

Status cuDevicePrimaryCtxRetain(Handle* context, int) CALL(NOTHING, device.retained++, *context = CONTEXT)
Status cuDevicePrimaryCtxRelease(int) CALL(NOTHING, require(device.retained--, INVALID_CONTEXT, "it is not retained"))
Status cuCtxPushCurrent(Handle context) CALL(NOTHING, {
  require(context == CONTEXT, INVALID_CONTEXT, "it is no context");
  contexts_pushed++;
})

Status cuCtxPopCurrent(Handle* context) {
  const Status status = answer(__func__, A_CONTEXT, [&] { context && (*context = CONTEXT); });
  contexts_pushed = std::max(0, contexts_pushed - 1);
  return status;
}

// Memory.

Status cuMemAlloc(uint64_t* address, size_t bytes) CALL(NO_CAPTURE, *address = allocate(bytes))
Status cuMemHostAlloc(uint64_t* address, size_t bytes, unsigned) CALL(NO_CAPTURE, {
  device.pinned.insert(*address = allocate(bytes));
})

Status cuMemFree(uint64_t address) CALL(NO_CAPTURE, {
  require(!device.pinned.contains(address) && device.memory.erase(address), INVALID_VALUE, "it is not allocated");
})

Status cuMemFreeHost(uint64_t address) CALL(NO_CAPTURE, {
  require(device.pinned.erase(address) && device.memory.erase(address), INVALID_VALUE, "it is not allocated");
})

Status cuMemcpyHtoDAsync(uint64_t to, uint64_t from, size_t bytes, Handle stream) CALL(A_CONTEXT, {
  copy(to, from, bytes, from, stream);
})
Status cuMemcpyDtoHAsync(uint64_t to, uint64_t from, size_t bytes, Handle stream) CALL(A_CONTEXT, {
  copy(to, from, bytes, to, stream);
})

// Streams.

Status cuStreamCreate(Handle* stream, unsigned) CALL(A_CONTEXT, {
  *stream = device.streams.add(std::make_shared<Stream>());
})
Status cuStreamDestroy(Handle stream) CALL(A_CONTEXT, device.streams.destroy(stream))

Status cuStreamSynchronize(Handle stream) try {
  Work work;
  const Status status = answer(__func__, NO_CAPTURE, [&] {
    require(!device.streams[stream]->capture, CAPTURE_UNSUPPORTED, "the stream is being captured");
    work.swap(device.streams[stream]->queue);
  });
  for (const auto& piece : work) piece();  // With the device unlocked, so that other threads go on.
  return status;
} catch (const Refusal& refusal) {
  return refuse("cuStreamSynchronize", refusal);
}

Status cuLaunchHostFunc(Handle stream, void (*function)(void*), void* data) CALL(A_CONTEXT, {
  device.streams[stream]->submit({[=] {
    function(data);
    if (complaint) throw Refusal{LAUNCH_FAILED, *std::exchange(complaint, {})};
  }});
})

// Graphs.

Status cuThreadExchangeStreamCaptureMode(CaptureMode* mode) { return std::swap(*mode, capture_mode), SUCCESS; }
Status cuStreamIsCapturing(Handle stream, int* status) CALL(A_CONTEXT, *status = bool(device.streams[stream]->capture))

Status cuStreamBeginCapture(Handle stream, CaptureMode mode) CALL(A_CONTEXT, {
  require(!device.streams[stream]->capture, CAPTURE_UNSUPPORTED, "the stream is being captured");
  device.streams[stream]->capture = Capture{mode};
})

Status cuStreamEndCapture(Handle stream, Handle* graph) {
  std::optional<Capture> capture;  // It ends even if the call fails.
  if (const std::lock_guard lock(device_in_use); device.streams.contains(stream))
    capture.swap(device.streams[stream]->capture);
  return answer(__func__, A_CONTEXT, [&] {
    require(capture && !capture->broken, CAPTURE_INVALIDATED, "the capture was broken by an earlier call");
    *graph = device.graphs.add(std::make_shared<Work>(capture->work));
  });
}

Status cuGraphInstantiateWithFlags(Handle* executable, Handle graph, uint64_t) CALL(A_CONTEXT, {
  *executable = device.executables.add(device.graphs[graph]);
})
Status cuGraphDestroy(Handle graph) CALL(A_CONTEXT, device.graphs.destroy(graph))
Status cuGraphExecDestroy(Handle executable) CALL(A_CONTEXT, device.executables.destroy(executable))

Status cuGraphLaunch(Handle executable, Handle stream) CALL(A_CONTEXT, {
  device.streams[stream]->submit({[work = device.executables[executable]] {
    for (const auto& piece : *work) piece();
  }});
})

// Kernels. A module has one, and is its handle too.

Status cuModuleLoadData(Handle* module, const char* image) CALL(NO_CAPTURE, {
  const Cubin cubin(image);
  const bool fitting = cubin.architecture == 10 * device.settings.major + device.settings.minor;
  require(fitting, NO_BINARY_FOR_GPU, "the cubin is for another GPU");
  *module = device.modules.add(std::make_shared<Module>(cubin));
})

Status cuModuleUnload(Handle module) CALL(NO_CAPTURE, device.modules.destroy(module))

Status cuModuleGetFunction(Handle* function, Handle module, const char* name) CALL(A_CONTEXT, {
  require(device.modules[module]->kernel.program.name == name, NOT_FOUND, "the module has no such kernel");
  *function = module;
})

Status cuFuncSetAttribute(Handle function, int attribute, uint32_t value) CALL(A_CONTEXT, {
  constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
  require(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE, "the stand-in does not know that attribute");
  require(value <= most_shared_memory(), INVALID_VALUE, "this GPU does not have so much shared memory");
  device.modules[function]->most_shared = value;
})

Status cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** parameters, void** extra) CALL(A_CONTEXT, {
  require(!extra, INVALID_VALUE, "the stand-in takes parameters only as a list");
  launch(*config, device.modules[function], parameters);
})

// For ../driver.py.

Settings* stand_in_settings() { return &device.settings; }
const char* stand_in_fault() { return device.fault.c_str(); }
void stand_in_complain(const char* why) { complaint = why; }
int stand_in_has_context() { return device.retained && contexts_pushed; }

void stand_in_reset() {
  const std::lock_guard lock(device_in_use);
  device = {}, contexts_pushed = 0;
}

void stand_in_clear_log() {
  const std::lock_guard lock(device_in_use);
  device.calls.clear(), device.launches.clear();
}

int stand_in_holds(uint64_t address, size_t bytes) {
  const std::lock_guard lock(device_in_use);
  return device.memory.holding(address, bytes) != nullptr;
}

const char* stand_in_state() {
  static thread_local std::string text;
  const std::lock_guard lock(device_in_use);
  std::vector<std::string> nodes;
  for (const auto& [handle, work] : device.executables) nodes.push_back(std::to_string(work->size()));
  std::ostringstream json;
  json << R"({"calls": )" << joined(device.calls) << R"(, "launches": )" << joined(device.launches)
       << R"(, "nodes": )" << joined(nodes) << R"(, "alive": {"device": )" << device.memory.size() - device.pinned.size()
       << R"(, "pinned": )" << device.pinned.size() << R"(, "streams": )" << device.streams.size() << R"(, "graphs": )"
       << device.graphs.size() << R"(, "executables": )" << device.executables.size() << R"(, "modules": )"
       << device.modules.size() << R"(, "retained": )" << device.retained << "}}";
  return (text = json.str()).c_str();
}
}
#pragma GCC visibility pop
