"""The MAP network's scores beside max-product's, on models with cycles and on the user's own."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.solvers import max_product
from graphkiln.runtime.solvers.local_search import polish
from graphkiln.train.task import Predict, Score, Stream
from graphkiln.train.tasks.factors.map_inference import Sample, agreement_metrics
from graphkiln.train.tasks.factors.random_models import LoopySet, solved


def _answers(records: list[Record], predict: Predict, settings: Sample) -> dict[str, list[list[int]]]:
    answers = {"model": [scores.argmax(axis=1).tolist() for scores in predict(records)]}
    if settings.baselines:
        answers["max-product"] = [max_product.propagate(record.item, {}).assignment for record in records]
        answers["max-product, polished"] = [  # As the runtime polishes the network's answers.
            polish(record.item, each) if record.item.log_value(each) > -np.inf else each
            for record, each in zip(records, answers["max-product"], strict=True)
        ]
    return answers


def scores_on_a_file(records: list[Record], predict: Predict, settings: Sample) -> Iterator[Score]:
    """The mean log value of the possible answers; and the accuracy, where the file has labels."""
    known = [k for k, record in enumerate(records) if record.target is not None]
    for method, answers in _answers(records, predict, settings).items():
        values = np.array([record.item.log_value(each) for record, each in zip(records, answers, strict=True)])
        metrics = {"impossible": float(np.isinf(values).mean())}
        metrics |= {"log_value": float(values[np.isfinite(values)].mean())} if metrics["impossible"] < 1 else {}
        if known:
            wrong = [a != b for k in known for a, b in zip(answers[k], records[k].target, strict=True) if b is not None]
            metrics |= {"accuracy": 1 - float(np.mean(wrong)), "error_rate": float(np.mean(wrong))}
        yield Score(method, len(records), metrics, {"split": "all"})


def scores_with_cycles(name: LoopySet, predict: Predict, settings: Sample) -> Iterator[Score]:
    """`shortfall` is how far a possible answer's log value is below the optimum, for each variable."""
    rng, records = np.random.default_rng([settings.seed, 0, Stream.EVALUATION, *name.encode()]), []
    for k in range(settings.instances):
        model, best = solved(name, rng)
        scaled = dataclasses.replace(model, tables=tuple(settings.scale * table for table in model.tables))
        records.append(Record(scaled, best, k, f"instance {k}"))
    for method, answers in _answers(records, predict, settings).items():
        pairs = list(zip(records, answers, strict=True))
        agreement = np.array([np.equal(r.target, each).mean() for r, each in pairs])
        gaps = np.array([(r.item.log_value(r.target) - r.item.log_value(each)) / len(each) for r, each in pairs])
        own = {"optimal": float((gaps < 1e-9 * settings.scale).mean())}
        own |= {"shortfall": float(gaps[gaps < np.inf].mean())} if gaps.min() < np.inf else {}
        yield Score(method, len(records), agreement_metrics(agreement, np.isinf(gaps)) | own, {"set": name})
