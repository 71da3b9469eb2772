"""The tasks. A new one is a folder with a Codec and a Task, and one entry here. Each is imported on demand."""

from typing import NamedTuple

from graphkiln.runtime.schema import unknown


class Halves(NamedTuple):
    codec: str  # The class that serves the task, in NumPy alone.
    task: str  # The class that trains and exports the task. The runtime never imports it.


TASKS = {
    "graph-classification": Halves(
        "graphkiln.runtime.tasks.graphs.classification:ClassificationCodec",
        "graphkiln.train.tasks.graphs.classification:ClassificationTask",
    ),
    "graph-regression": Halves(
        "graphkiln.runtime.tasks.graphs.regression:RegressionCodec",
        "graphkiln.train.tasks.graphs.regression:RegressionTask",
    ),
    "molecule-regression": Halves(
        "graphkiln.runtime.tasks.graphs.properties:PropertyCodec",
        "graphkiln.train.tasks.graphs.properties:PropertyTask",
    ),
    "molecule-classification": Halves(
        "graphkiln.runtime.tasks.graphs.properties:AssayCodec", "graphkiln.train.tasks.graphs.properties:AssayTask"
    ),
    **{
        f"{per.lower()}-{kind.lower()}": Halves(
            f"graphkiln.runtime.tasks.graphs.nodes_and_pairs:{per}{kind}Codec",
            f"graphkiln.train.tasks.graphs.nodes_and_pairs:{per}{kind}Task",
        )
        for per in ("Node", "Pair")
        for kind in ("Classification", "Regression")
    },
    "factor-graph": Halves(
        "graphkiln.runtime.tasks.factors.codec:FactorCodec", "graphkiln.train.tasks.factors.task:FactorTask"
    ),
    "map": Halves(
        "graphkiln.runtime.tasks.factors.codec:FactorCodec", "graphkiln.train.tasks.factors.map_inference:MapTask"
    ),
    "graphical-model": Halves(
        "graphkiln.runtime.tasks.factors.map_codec:MapCodec", "graphkiln.train.tasks.factors.any_model:AnyModelTask"
    ),
    "max-product": Halves(
        "graphkiln.runtime.tasks.factors.potentials:PotentialCodec",
        "graphkiln.train.tasks.factors.max_product:MaxProductTask",
    ),
    "motion": Halves(
        "graphkiln.runtime.tasks.motion.codec:MotionCodec", "graphkiln.train.tasks.motion.task:MotionTask"
    ),
    "tensors": Halves(
        "graphkiln.runtime.tasks.modules.codec:TensorCodec", "graphkiln.train.tasks.tensors.task:TensorTask"
    ),
    "ldpc": Halves(
        "graphkiln.runtime.tasks.decoding.codec:DecoderCodec", "graphkiln.train.tasks.decoding.task:DecodingTask"
    ),
    "decoder": Halves(
        "graphkiln.runtime.tasks.decoding.codec:SumProductCodec",
        "graphkiln.train.tasks.decoding.sum_product_task:SumProductTask",
    ),
}


def registered(name: object) -> Halves:
    if not isinstance(name, str) or name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]
