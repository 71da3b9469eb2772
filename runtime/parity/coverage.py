"""Which input columns no case reaches. In a bundle with no exact check, their weights could be anything."""

from collections.abc import Sequence

from graphkiln.runtime.backends.routing import Forms
from graphkiln.runtime.tasks.encoder import Encoder
from graphkiln.runtime.tasks.graphs.codec import GraphCodec


def unreached(codec: Encoder, items: Sequence[Forms]) -> list[str]:
    """A column is a label, a feature, a factor type or a position in a factor."""
    missing = []
    for name, spec in next(iter(codec.forms.values())).items():
        if spec.dtype == "float32" and spec.varies and isinstance(width := spec.axes[-1], int):
            tables = [item[item.first][0][name] for item in items]
            missing += [(name, k) for k in range(width) if not any(table[..., k].any() for table in tables)]
    if isinstance(codec, GraphCodec):
        return [codec.encoding.channel_names[column] for _, column in missing]
    return [f"column {column} of {tensor}" for tensor, column in missing]
