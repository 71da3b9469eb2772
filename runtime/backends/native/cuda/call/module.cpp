// A whole call on the GPU, in C++: encode, launch the CUDA graph, wait, and scale. ../device.py supplies the handles.
#include "tasks/graphs/host/python.h"  // First, as Python's header must be.

#include <chrono>
#include <exception>

#include "sources.h"

namespace {

// What Worker.handles holds: the driver's functions, and the worker's own stream and buffers.
struct Handles {
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*exchange_capture_mode)(int*);
  int (*launch)(void*, void*);
  int (*synchronise)(void*);
  void *context, *stream;
  int32_t* packed;
  int64_t room;
  const float* output;
  void* graphs[64][2];  // By the logarithm of a capacity's rows, and by whether it is for several items.
};

struct DriverFailed {
  const char* function;
  int status;
};

struct Raised {};  // Python's exception is set.

void check(const char* function, int status) {
  if (status) throw DriverFailed{function, status};
}

template <class Work>
std::exception_ptr failure_of(const Work& work) try {
  return work(), nullptr;
} catch (...) {
  return std::current_exception();
}

// No destructor takes the GIL back: at exit Python ends a daemon thread there, by unwinding its stack.
template <class Work>
void without_the_gil(const Work& work) {
  PyThreadState* state = PyEval_SaveThread();
  const std::exception_ptr failure = failure_of(work);
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

// As Driver.current does.
template <class Work>
void with_the_context(const Handles& driver, const Work& work) {
  int mode = 2;  // Relaxed.
  check("cuCtxPushCurrent", driver.push_context(driver.context));
  driver.exchange_capture_mode(&mode);
  const std::exception_ptr failure = failure_of(work);
  driver.exchange_capture_mode(&mode);
  void* popped;
  const int status = driver.pop_context(&popped);
  if (failure) std::rethrow_exception(failure);
  check("cuCtxPopCurrent", status);
}

// A worker, and the batch that it is running.
class Lane {
 public:
  explicit Lane(PyObject* worker)
      : worker(worker), held(Object(PyObject_GetAttrString(worker, "handles")), CONTIGUOUS) {
    expect(held.bytes() == sizeof(Handles));
  }

  // After an error, a run may still be reading the buffers.
  ~Lane() {
    if (running) failure_of([&] { with_the_context(handles(), [&] { wait(); }); });
  }

  const Handles& handles() const { return *reinterpret_cast<const Handles*>(held.data); }

  // Returns whether the CUDA graph for the batch has been captured.
  template <class Source>
  bool take(Source& source, double* first_answer) {
    batch = source.pack(handles().packed, handles().room, answers = first_answer);
    return graph();
  }

  void capture() {
    PyObject* done = PyObject_CallMethod(worker, "capture", "LLL", (long long)batch.items, (long long)batch.rows,
                                         (long long)batch.words);
    if (!done) throw Raised();
    Py_DECREF(done);
    expect(graph());
  }

  // Returns the number of items in the batch.
  int64_t launch() {
    running = true;
    clocked([&] { check("cuGraphLaunch", handles().launch(graph(), handles().stream)); });
    return batch.items;
  }

  template <class Source>
  void finish(const Source& source) {
    if (running) wait(), expect(source.finish(handles().output, batch.items, answers));
  }

  std::chrono::duration<double> on_the_device{0};

 private:
  PyObject* const worker;
  const Array held;
  Packed batch;
  double* answers = nullptr;
  bool running = false;

  void* graph() const { return handles().graphs[batch.log_rows()][batch.items > 1]; }

  void wait() {
    running = false;
    clocked([&] { check("cuStreamSynchronize", handles().synchronise(handles().stream)); });
  }

  template <class Work>
  void clocked(const Work& work) {
    const auto started = std::chrono::steady_clock::now();
    work();
    on_the_device += std::chrono::steady_clock::now() - started;
  }
};

// (items, answers, a worker, another) -> the seconds spent on the device; or the driver's function that failed, and
// its status. The workers take turns, so that the next batch is encoded while the device runs this one.
template <class Source>
PyObject* answer(Source source, Arguments a) try {
  expect(PyList_CheckExact(a[0]));
  const int64_t count = PyList_Size(a[0]);
  const Array out(a[1], WRITABLE);
  expect(out.item_size == 8 && out.rows == count && out.columns == source.outputs);
  Lane first(a[2]), second(a[3]), *own = &first, *other = &second;
  for (int64_t done = 0; done < count; std::swap(own, other)) {
    if (PyErr_CheckSignals()) throw Raised();
    source.look_at(a[0], done, count);
    auto run = [&] {
      with_the_context(own->handles(), [&] {
        done += own->launch();
        other->finish(source);
        if (done == count) own->finish(source);
      });
    };
    bool captured;
    without_the_gil([&] {
      if ((captured = own->take(source, reinterpret_cast<double*>(out.memory()) + done * source.outputs))) run();
    });
    if (!captured) own->capture(), without_the_gil(run);
  }
  return PyFloat_FromDouble((first.on_the_device + second.on_the_device).count());
} catch (const DriverFailed& failure) {
  return Py_BuildValue("si", failure.function, failure.status);
} catch (const Raised&) {
  return nullptr;
}

PyObject* make_packing(Arguments a) { return capsule_of(new Packing(Node::of(bytes_of(a[0])))); }

PyObject* answer_graphs(Arguments a) { return answer(Graphs(inside<Encoder>(a[0]), inside<Packing>(a[1])), a + 2); }

PyObject* answer_words(Arguments a) { return answer(Words(a[0], integer(a[1]), integer(a[2])), a + 3); }

PyMethodDef methods[] = {method<make_packing, 1>("make_packing"), method<answer_graphs, 6>("answer_graphs"),
                         method<answer_words, 7>("answer_words"), {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_call", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__call() { return look_up_names() ? PyModule_Create(&definition) : nullptr; }
