from graphkiln.tools import triton_model


class TritonPythonModel(triton_model.Served):
    pass
