// The extension behind ../compiled.py, which describes each function. Each returns None for what is unusual.
#include <memory>

#include "buffers.h"

namespace {

// The rows of a float64 array from `first` on, of which there must be `count`.
double* answers_of(const Encoder& encoder, const Array& out, int64_t first, int64_t count) {
  expect(out.item_size() == 8 && out.columns == encoder.outputs() && 0 <= first && first + count <= out.rows);
  return reinterpret_cast<double*>(out.data()) + first * out.columns;
}

std::vector<double> reals(PyObject* value) {
  const Array array(value, CONTIGUOUS);
  const auto* first = reinterpret_cast<const double*>(array.data());
  return {first, first + array.bytes() / 8};
}

std::unordered_map<std::string, int64_t> slots(PyObject* by_bytes) {
  std::unordered_map<std::string, int64_t> found;
  PyObject *key, *slot;
  for (Py_ssize_t at = 0; PyDict_Next(by_bytes, &at, &key, &slot);)
    found[std::string(PyBytes_AsString(key), PyBytes_Size(key))] = integer(slot);
  return found;
}

Vocabulary vocabulary(PyObject* parts) {
  return {slots(entry(parts, 0)), slots(entry(parts, 1)), entry(parts, 2) == Py_True};
}

Scaling scaling(PyObject* parts) { return {reals(entry(parts, 0)), reals(entry(parts, 1))}; }

PyObject* make_encoder(Arguments a) {
  auto size = [&](int k) { return integer(entry(a[3], k)); };
  auto encoder = std::make_unique<Encoder>(Encoder{
      a[0], a[1] == Py_True, a[2] == Py_True, size(0), size(1), size(2), size(3), size(4), size(5),
      vocabulary(a[4]), vocabulary(a[5]), scaling(a[6]), scaling(a[7]), reals(a[8]), reals(a[9]), reals(a[10])});
  auto destroy = [](PyObject* capsule) { delete &encoder_of(capsule); };
  return PyCapsule_New(encoder.release(), nullptr, destroy);
}

PyObject* normalise_graph(Arguments a) {
  normalise(a[0], integer(a[1]));
  Py_RETURN_TRUE;
}

PyObject* place(Arguments a) {
  const Encoder& encoder = encoder_of(a[0]);
  const Array buckets(a[2], CONTIGUOUS), buffer(a[3], WRITABLE), out(a[5], WRITABLE);
  const int64_t slot = integer(a[4]);
  Placed placed;
  encoder.encode(a[1], placed.graph, answers_of(encoder, out, integer(a[6]), 1));
  for (int64_t k = 0; k < buckets.rows; k++) {
    const auto* bucket = reinterpret_cast<const int64_t*>(buckets.at(k));
    if (!placed.fits(bucket)) continue;
    if (buffer) {
      expect(0 <= slot && slot < bucket[BATCH] && bucket[INPUT_BYTES] <= buffer.bytes());
      placed.write(encoder, bucket, slot, buffer.data());
    }
    const std::vector<int64_t> sizes = placed.sizes(bucket);
    const Object found(PyTuple_New(1 + sizes.size()));
    for (size_t at = 0; at <= sizes.size(); at++) PyTuple_SetItem(found, at, PyLong_FromLongLong(at ? sizes[at - 1] : k));
    return Py_NewRef(found);
  }
  Py_RETURN_NONE;
}

PyObject* finish(Arguments a) {
  const Encoder& encoder = encoder_of(a[0]);
  const Array raw(a[1], CONTIGUOUS), out(a[2], WRITABLE);
  expect(raw.item_size() == 4 && raw.columns == encoder.outputs());
  double* answers = answers_of(encoder, out, integer(a[3]), raw.rows);
  return PyBool_FromLong(encoder.finish(reinterpret_cast<const float*>(raw.data()), raw.rows, answers));
}

PyObject* run_on_cpu(Arguments a) {
  struct Input {  // The kernels' Table; the function is in their machine.cpp.
    const void* data;
    int64_t rows;
  };
  using Run = int64_t (*)(void*, const void*, int64_t, int64_t, float*, int64_t);
  const Encoder& encoder = encoder_of(a[0]);
  const auto run = reinterpret_cast<Run>(PyLong_AsVoidPtr(a[1]));
  void* machine = PyLong_AsVoidPtr(a[2]);
  expect(PyList_CheckExact(a[3]));
  const int64_t count = PyList_Size(a[3]), outputs = encoder.outputs();
  const Array out(a[4], WRITABLE);
  double* answers = answers_of(encoder, out, integer(a[5]), count);

  // Each graph's sizes, and then its program's inputs, in their layout's order.
  std::vector<Encoded> graphs(count);
  std::vector<int32_t> sizes(2 * count);
  std::vector<Input> inputs;
  for (int64_t k = 0; k < count; k++) {
    Encoded& graph = graphs[k];
    encoder.encode(PyList_GetItem(a[3], k), graph, answers + k * outputs);
    const int64_t rows = sizes[2 * k] = graph.rows, n = sizes[2 * k + 1] = graph.n;
    inputs.insert(inputs.end(), {{&sizes[2 * k], 2}, {graph.table.data(), rows}, {graph.index.data(), n * n},
                                 {graph.distance.data(), n * n}});
  }
  std::vector<float> raw(count * outputs);
  const bool ran = run(machine, inputs.data(), count, 4, raw.data(), outputs);  // It lets go of the GIL.
  if (PyErr_Occurred()) return nullptr;                                         // A signal's handler has raised.
  return PyBool_FromLong(ran && encoder.finish(raw.data(), count, answers));
}

PyMethodDef methods[] = {method<make_encoder, 11>("make_encoder"), method<normalise_graph, 2>("normalise"),
                         method<place, 7>("place"),                method<finish, 4>("finish"),
                         method<run_on_cpu, 6>("run_on_cpu"),      {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_host", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__host() { return look_up_names() ? PyModule_Create(&definition) : nullptr; }
