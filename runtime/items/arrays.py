"""Checked arrays from whatever a caller passed: lists, NumPy arrays or tensors."""

from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def reals(name: str, value: Any, *, infinite: bool = False) -> np.ndarray:
    """A float64 copy whose entries must be finite in float32.

    With `infinite`, larger ones are clipped to that range.
    """
    array = as_array(name, value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real numbers, but holds {example_of(array)}")
    array = array.astype(np.float64).clip(-_FLOAT32_MAX, _FLOAT32_MAX) if infinite else array.astype(np.float64)
    fine = np.abs(array) <= _FLOAT32_MAX
    if not fine.all():
        where = np.argwhere(~fine)[0].tolist()
        raise InputError(f"{name}{where} is {array[tuple(where)]}; every value must be a finite float32")
    return array


def integers(name: str, value: Any) -> np.ndarray:
    """An int64 copy. 2.0 is taken as 2; 2.5 is refused."""
    array = as_array(name, value)
    if array.dtype.kind in "biu":
        return array.astype(np.int64)
    array = reals(name, array)
    broken = (array != np.round(array)) | (np.abs(array) > 2**53)
    if broken.any():
        raise InputError(f"{name} must be whole numbers, but holds {array[broken][0]}")
    return array.astype(np.int64)


def labels(name: str, value: Any, count: int, per: str) -> np.ndarray:
    """(count,) whole numbers or text."""
    array = as_array(name, value)
    array = array.copy() if array.dtype.kind == "U" else integers(name, array)
    if array.shape not in ((count,), (count, 1)):
        raise InputError(f"{name} has shape {array.shape}, but must have one label per {per}: ({count},)")
    return array.reshape(count)


def features(name: str, value: Any, count: int, per: str) -> np.ndarray:
    """(count, width) reals; a flat list is one column."""
    array = reals(name, value)
    if array.ndim not in (1, 2) or len(array) != count:
        raise InputError(f"{name} has shape {array.shape}, but must have one row per {per}: {count} rows")
    return array[:, None] if array.ndim == 1 else array


def as_array(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length; make them equal") from None
    except (TypeError, RuntimeError) as error:  # A tensor that is sparse, or of a type that NumPy lacks.
        raise InputError(f"{name} is not a plain array ({error}); make it dense, in float32 or int64") from None


def example_of(array: np.ndarray) -> str:
    odd = (entry for entry in array.ravel().tolist() if not isinstance(entry, int | float))
    return repr(next(odd, "a number that is too large"))[:60]
