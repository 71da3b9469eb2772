"""A strict stand-in for a GPU and its libraries. It proves graphkiln's logic, not the real backends.

libcuda/ and ptx/   the driver, and the simulator in which it runs kernels; driver.py has its controls
nvinfer.py          TensorRT, on that driver
frameworks.py       ONNX Runtime's CUDA provider and PyTorch's CUDA graphs, on that driver
"""
