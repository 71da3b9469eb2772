// The extension behind ../compiled.py, which describes each function. Each returns None for what is unusual.
#include "buffers.h"

namespace {

// The rows of a float64 array from `first` on, of which there must be `count`.
double* answers_of(const Encoder& encoder, const Array& out, int64_t first, int64_t count) {
  expect(out.item_size == 8 && out.columns == encoder.outputs() && 0 <= first && first + count <= out.rows);
  return reinterpret_cast<double*>(out.memory()) + first * out.columns;
}

PyObject* make_encoder(Arguments a) { return capsule_of(new Encoder(a[0], Node::of(bytes_of(a[1])))); }

PyObject* normalise_graph(Arguments a) {
  normalise(a[0], integer(a[1]));
  Py_RETURN_TRUE;
}

PyObject* place(Arguments a) {
  const Encoder& encoder = inside<Encoder>(a[0]);
  const Array buckets(a[2], CONTIGUOUS), buffer(a[3], WRITABLE), out(a[5], WRITABLE);
  const int64_t slot = integer(a[4]);
  Placed placed(encoder, a[1], answers_of(encoder, out, integer(a[6]), 1));
  for (int64_t k = 0; k < buckets.rows; k++) {
    const auto* bucket = reinterpret_cast<const int64_t*>(buckets.at(k));
    if (!placed.fits(bucket)) continue;
    if (buffer) {
      expect(0 <= slot && slot < bucket[BATCH] && bucket[INPUT_BYTES] <= buffer.bytes());
      placed.write(encoder, bucket, slot, buffer.memory());
    }
    const std::vector<int64_t> sizes = placed.sizes(bucket);
    const Object found(PyTuple_New(1 + sizes.size()));
    for (size_t at = 0; at <= sizes.size(); at++)
      PyTuple_SetItem(found, at, PyLong_FromLongLong(at ? sizes[at - 1] : k));
    return Py_NewRef(found);
  }
  Py_RETURN_NONE;
}

PyObject* finish(Arguments a) {
  const Encoder& encoder = inside<Encoder>(a[0]);
  const Array raw(a[1], CONTIGUOUS), out(a[2], WRITABLE);
  expect(raw.item_size == 4 && raw.columns == encoder.outputs());
  double* answers = answers_of(encoder, out, integer(a[3]), raw.rows);
  return PyBool_FromLong(finish_all(encoder, reinterpret_cast<const float*>(raw.data), raw.rows, answers));
}

// Calls the library's gk_internal_run without the GIL, and returns its status. `machine` has the address of that
// function, the runner, and the number of the main thread. Only that thread can run a signal's handler.
int run_jobs(PyObject* machine, const Job* jobs, int64_t count) {
  using Run = int (*)(void*, const Job*, int64_t, Watch::Ask, void*);
  const auto number = [&](int k) { return PyLong_AsVoidPtr(PyTuple_GetItem(machine, k)); };
  const auto run = reinterpret_cast<Run>(number(0));
  void* const runner = number(1);
  const bool watched = uintptr_t(number(2)) == PyThread_get_thread_ident();
  const Watch::Ask has_raised = [](void* state) {
    PyEval_RestoreThread(static_cast<PyThreadState*>(state));
    const bool raised = PyErr_CheckSignals();
    return PyEval_SaveThread(), raised;
  };
  PyThreadState* const state = PyEval_SaveThread();
  const int status = run(runner, jobs, count, watched ? has_raised : nullptr, state);
  PyEval_RestoreThread(state);  // In no destructor: at exit Python ends a daemon thread here, by unwinding its stack.
  return status;
}

PyObject* run(Arguments a) {
  const int status = run_jobs(a[0], static_cast<const Job*>(PyLong_AsVoidPtr(a[1])), integer(a[2]));
  return PyErr_Occurred() ? nullptr : PyLong_FromLong(status);
}

PyObject* run_graphs(Arguments a) {
  const Encoder& encoder = inside<Encoder>(a[0]);
  expect(PyList_CheckExact(a[2]));
  const int64_t count = PyList_Size(a[2]), outputs = encoder.outputs();
  const Array out(a[3], WRITABLE);
  double* answers = answers_of(encoder, out, integer(a[4]), count);

  std::vector<Encoded> graphs(count);
  std::vector<Job> jobs;
  GraphEncoder::Room room;
  for (int64_t k = 0; k < count; k++) {
    PyObject* graph = PyList_GetItem(a[2], k);
    GraphArrays(graph, encoder.nodes_of(graph)).encode(encoder, graphs[k], room, answers + k * outputs);
    jobs.push_back(graphs[k].job(outputs));
  }
  bool fine = !run_jobs(a[1], jobs.data(), count);
  if (PyErr_Occurred()) return nullptr;  // A signal's handler has raised.
  for (int64_t k = 0; fine && k < count; k++) fine = finish_all(encoder, jobs[k].out, 1, answers + k * outputs);
  return PyBool_FromLong(fine);
}

PyMethodDef methods[] = {method<make_encoder, 2>("make_encoder"), method<normalise_graph, 2>("normalise"),
                         method<place, 7>("place"),               method<finish, 4>("finish"),
                         method<run, 3>("run"),                   method<run_graphs, 5>("run_graphs"), {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_host", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__host() { return look_up_names() ? PyModule_Create(&definition) : nullptr; }
