"""The tasks. A new one is a folder with a Codec and a Task, and one entry here. Each is imported on demand."""

from typing import NamedTuple

from graphkiln.runtime.schema import unknown


class Halves(NamedTuple):
    codec: str  # What serves it, in NumPy alone.
    task: str  # What trains and exports it. The runtime never imports that.


TASKS = {
    "graph-classification": Halves(
        "graphkiln.runtime.graphs.classification:ClassificationCodec",
        "graphkiln.train.tasks.classification:ClassificationTask",
    ),
    "graph-regression": Halves(
        "graphkiln.runtime.graphs.regression:RegressionCodec", "graphkiln.train.tasks.regression:RegressionTask"
    ),
    "factor-graph": Halves("graphkiln.runtime.factors.codec:FactorCodec", "graphkiln.train.tasks.factors:FactorTask"),
    "map": Halves("graphkiln.runtime.factors.codec:FactorCodec", "graphkiln.train.tasks.map_inference:MapTask"),
    "max-product": Halves(
        "graphkiln.runtime.factors.potentials:PotentialCodec", "graphkiln.train.tasks.max_product:MaxProductTask"
    ),
    "motion": Halves("graphkiln.runtime.motion.codec:MotionCodec", "graphkiln.train.tasks.motion:MotionTask"),
    "ldpc": Halves("graphkiln.runtime.decoding.codec:DecoderCodec", "graphkiln.train.tasks.decoding:DecodingTask"),
}


def registered(name: object) -> Halves:
    if not isinstance(name, str) or name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]
