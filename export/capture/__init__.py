"""Turns a PyTorch module into a program: graphkiln's own list of operators, which the backends run.

The module runs on a small item, and each of PyTorch's basic operations is "raised", or translated, as it happens. The
item's sizes are primes that no weight has. So any dimension can be read as a product of sizes, whatever reshapes led to
it.

raising.py runs the module, recorder.py watches it, and rules/ has the translations. views.py tracks how each tensor is
laid out. An operation with no translation becomes a foreign operator, which only the ONNX files can run.
"""
