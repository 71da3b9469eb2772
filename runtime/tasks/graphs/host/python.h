// Python objects and NumPy arrays, through the stable ABI and the buffer protocol alone.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "library/tasks/arrays.h"

// Whatever is wrong, or merely rare, is left to the NumPy path, which words its errors for Python's users.
inline void expect(bool usual) { REQUIRE(usual, "it is unusual"); }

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

// The memory of an ndarray of one or two dimensions.
class Array : public Matrix {
 public:
  int64_t dimensions = 0;

  // None gives an array of no dimensions.
  explicit Array(PyObject* array, int flags = PyBUF_RECORDS_RO) {
    if (array == Py_None) return;
    expect((PyObject*)Py_TYPE(array) == numpy.ndarray && PyObject_GetBuffer(array, &held.view, flags) == 0);
    const Py_buffer& view = held.view;
    dimensions = view.ndim;
    expect(dimensions == 1 || dimensions == 2);
    data = memory(), rows = view.shape[0], columns = dimensions == 2 ? view.shape[1] : 1, item_size = view.itemsize;
    std::copy_n(view.strides, dimensions, strides);
    const char* code = view.format ? view.format + std::strspn(view.format, "0123456789") : "B";
    type = code[0] && !code[1] && code[0] != 's' ? code[0] : '?';  // Another byte order has a prefix.
  }

  bool has_integers() const { return type == 'l' || type == 'q' || type == 'i'; }
  bool has_reals() const { return type == 'd' || type == 'f'; }
  bool has_text() const { return type == 'w'; }
  int64_t bytes() const { return held.view.len; }
  char* memory() const { return static_cast<char*>(held.view.buf); }

 private:
  struct Held {
    Py_buffer view{};
    ~Held() {
      if (view.obj) PyBuffer_Release(&view);
    }
  } held;
};

inline Span<char> bytes_of(PyObject* value) {
  expect(PyBytes_CheckExact(value));
  return {PyBytes_AsString(value), PyBytes_Size(value)};
}

// What a capsule owns.
template <class T>
const T& inside(PyObject* capsule) {
  const auto* held = static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr));
  expect(held);
  return *held;
}

template <class T>
PyObject* capsule_of(T* owned) {
  return PyCapsule_New(owned, nullptr, [](PyObject* capsule) { delete &inside<T>(capsule); });
}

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
} catch (const Failure&) {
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
