"""Tasks, imported on demand. To add one, write a Codec and a Task, and name each in its table."""

import pkgutil

from graphkiln.runtime.schema import unknown
from graphkiln.train.tasks.base import Task

TASKS = {
    "graph-classification": "graphkiln.train.tasks.classification:ClassificationTask",
    "graph-regression": "graphkiln.train.tasks.regression:RegressionTask",
    "factor-graph": "graphkiln.train.tasks.factors:FactorTask",
    "map": "graphkiln.train.tasks.map_inference:MapTask",
    "max-product": "graphkiln.train.tasks.max_product:MaxProductTask",
    "motion": "graphkiln.train.tasks.motion:MotionTask",
    "ldpc": "graphkiln.train.tasks.decoding:DecodingTask",
}


def task_class(name: object) -> type[Task]:
    if not isinstance(name, str) or name not in TASKS:
        raise unknown("task", name, TASKS)
    found: type[Task] = pkgutil.resolve_name(TASKS[name])
    return found
