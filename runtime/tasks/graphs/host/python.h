// Python objects and NumPy arrays, through the stable ABI and the buffer protocol alone.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <vector>

// Whatever is wrong, or merely rare, is left to the NumPy path. So only that path words errors.
struct Unusual {};

inline void expect(bool usual) {
  if (!usual) throw Unusual{};
}

// An owned reference. A call that failed is unusual.
class Object {
 public:
  explicit Object(PyObject* owned) : object(owned) { expect(owned); }
  Object(Object&& other) : object(other.object) { other.object = nullptr; }
  ~Object() { Py_XDECREF(object); }
  operator PyObject*() const { return object; }

 private:
  PyObject* object;
};

struct NumPy {
  PyObject *ndarray, *asarray, *int64, *float64;
};
inline NumPy numpy;

inline int64_t integer(PyObject* value) {
  expect(PyLong_CheckExact(value));
  const int64_t found = PyLong_AsLongLong(value);
  expect(found != -1 || !PyErr_Occurred());
  return found;
}

// The memory of an ndarray of one or two dimensions. One dimension is read as one column.
class Array {
 public:
  int64_t rows = 0, columns = 0, dimensions = 0;

  // None gives an array of no dimensions.
  explicit Array(PyObject* array, int flags = PyBUF_RECORDS_RO) {
    if (array == Py_None) return;
    expect((PyObject*)Py_TYPE(array) == numpy.ndarray && PyObject_GetBuffer(array, &held.view, flags) == 0);
    const Py_buffer& view = held.view;
    dimensions = view.ndim;
    expect(dimensions == 1 || dimensions == 2);
    rows = view.shape[0], columns = dimensions == 2 ? view.shape[1] : 1;
    const char* code = view.format ? view.format + std::strspn(view.format, "0123456789") : "B";
    type = code[0] && !code[1] ? code[0] : '?';  // Another byte order has a prefix.
  }

  explicit operator bool() const { return dimensions; }
  bool has_integers() const { return type == 'l' || type == 'q' || type == 'i'; }
  bool has_reals() const { return type == 'd' || type == 'f'; }
  bool has_text() const { return type == 'w'; }
  int64_t item_size() const { return held.view.itemsize; }
  int64_t bytes() const { return held.view.len; }
  char* data() const { return static_cast<char*>(held.view.buf); }

  const char* at(int64_t row, int64_t column = 0) const {
    return data() + row * held.view.strides[0] + (column ? column * held.view.strides[1] : 0);
  }
  int64_t whole(int64_t row, int64_t column = 0) const {
    return item_size() == 8 ? read<int64_t>(row, column) : read<int32_t>(row, column);
  }
  double real(int64_t row, int64_t column) const {
    return type == 'd' ? read<double>(row, column) : type == 'f' ? read<float>(row, column) : double(whole(row, column));
  }

 private:
  struct Held {
    Py_buffer view{};
    ~Held() {
      if (view.obj) PyBuffer_Release(&view);
    }
  } held;
  char type = 0;

  template <class T>
  T read(int64_t row, int64_t column) const {
    T value;
    std::memcpy(&value, at(row, column), sizeof value);
    return value;
  }
};

// An array to write into, or to read as plain memory.
constexpr int CONTIGUOUS = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT, WRITABLE = CONTIGUOUS | PyBUF_WRITABLE;

// A read-only ndarray with a copy of the data. With no columns it has one dimension.
inline Object frozen_array(const void* data, size_t bytes, PyObject* dtype, long long rows, long long columns) {
  const Object copy(PyBytes_FromStringAndSize(static_cast<const char*>(data), bytes));
  const Object shape(columns ? Py_BuildValue("LL", rows, columns) : PyLong_FromLongLong(rows));
  return Object(PyObject_CallFunctionObjArgs(numpy.ndarray, (PyObject*)shape, dtype, (PyObject*)copy, nullptr));
}

using Arguments = PyObject* const*;

template <PyObject* (*function)(Arguments), Py_ssize_t ARGUMENTS>
PyObject* guarded(PyObject*, Arguments arguments, Py_ssize_t count) try {
  if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "it takes %zd arguments, not %zd", ARGUMENTS, count);
  return function(arguments);
} catch (const Unusual&) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;  // An interrupt.
  PyErr_Clear();
  Py_RETURN_NONE;
} catch (const std::exception&) {
  return PyErr_NoMemory();
}

template <PyObject* (*function)(Arguments), Py_ssize_t ARGUMENTS>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(guarded<function, ARGUMENTS>)), METH_FASTCALL};
}
