"""One operation at a time: it runs on every backend, or on ONNX alone, or is refused by name. It is never wrong."""

import math

import pytest
import torch
from random_modules import check_everywhere, example
from torch import nn
from torch.nn import functional as F

from graphkiln.export.capture.foreign import foreign_in
from graphkiln.export.tensors import open_tensors
from graphkiln.runtime.program.types import Declined

EXAMPLES, OTHERS = [example(n) for n in (3, 4, 8)], [example(n, seed=1) for n in (6, 3, 9)]
TABLE, FILTER = torch.linspace(-1, 1, 160).view(40, 4), torch.linspace(-1, 1, 72).view(2, 4, 3, 3)


class Step(nn.Module):
    """On x (1, n, n, 4), h (1, n, 4) and e (2, edges)."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, h, e):
        return self.function(x, h, e)


def n_of(h):
    return h.shape[1]


def put(target, place, value):
    target[place] = value
    return target


def after(x, write):
    """A view from before the write must see it."""
    earlier = x.transpose(1, 2)
    write(x)
    return x + 2 * earlier


def checked(x, h, e):
    assert torch.allclose(x, x.clone()) and not h.isnan().any(), f"{h.max().item():.2f}"
    assert (x[0, 0, 0] != x[0, 0, 0] + 100).all() and e.max().item() < h.shape[1]
    if (h.abs() > 1e4).any() or h.min() >= 0.5:
        raise ValueError(h)
    return h / h.abs().max().item()


def softmax_over_edges(x, h, e):
    scores = (h[0, e[0]] * h[0, e[1]]).sum(-1)
    top = torch.full([n_of(h)], -math.inf).scatter_reduce(0, e[1], scores, "amax")
    powers = (scores - top[e[1]]).exp()
    return powers / torch.zeros(n_of(h)).scatter_add_(0, e[1], powers)[e[1]]


def normalised(x, h, e):
    adjacency = put(torch.zeros(n_of(h), n_of(h)), (e[0], e[1]), 1)
    scale = adjacency.sum(1).pow(-0.5)
    scale[scale.isinf()] = 0
    return scale[:, None] * adjacency * scale @ h[0]


NATIVE = {
    "sizes as numbers": lambda x, h, e: [
        h / math.sqrt(n_of(h)),
        h / (n_of(h) * (n_of(h) - 1)),
        h * math.log(n_of(h) + 1) + (2 * n_of(h) + 1),
        h * e.shape[1] / n_of(h),
        h.sum() / x.numel(),
    ],
    "checks on values": checked,
    "activations": lambda x, h, e: [
        f(h) for f in (F.elu, F.softplus, F.mish, F.hardswish, F.selu, F.logsigmoid, F.glu)
    ],
    "functions": lambda x, h, e: [h.erf(), h.sign(), (7 * h).floor(), (3 * h).long(), h.abs() ** 1.5, 2**h, h.expm1()],
    "waves": lambda x, h, e: [(50 * h).sin(), (torch.arange(n_of(h))[:, None] * torch.tensor([1, 0.1])).cos()],
    "whole numbers": lambda x, h, e: [e % 3, (e - 4) // 3, torch.div(e - 4, 3, rounding_mode="trunc"), e[0] == e[1]],
    "moments": lambda x, h, e: [x.std((1, 2)), x.var(), h.norm(dim=1), F.normalize(h, dim=-1), h.log_softmax(1)],
    "a norm over everything": lambda x, h, e: F.layer_norm(x, x.shape[1:]),
    "positions of maxima": lambda x, h, e: [h.argmax(1), h.min(-1).indices, (h > 1).any(1), (x > -1).all()],
    "one node": lambda x, h, e: [x[:, 0], h[:, -1], h[:, n_of(h) - 1], h[:, :2], h[:, -2:]],
    "powers of constants": lambda x, h, e: [3**h, torch.tensor([2.0, 5, 7, 9]) ** h],
    "a flip and a roll": lambda x, h, e: [x.flip(1, 3), h.roll(1, 1), h.roll(1, 2)],
    "triangles": lambda x, h, e: [x[..., 0].tril(), x[..., 1] * torch.ones(n_of(h), n_of(h)).triu(1)],
    "a band": lambda x, h, e: x[..., 0] * (((k := torch.arange(n_of(h)))[:, None] - k).abs() < 6),
    "a running sum": lambda x, h, e: h.cumsum(1),
    "flat pairs": lambda x, h, e: [x.flatten(1, 2).softmax(1), h.flatten()],
    "both directions": lambda x, h, e: torch.zeros_like(h).index_add_(
        1, torch.cat([e[0], e[1]]), h[:, e.flip(0).flatten()]
    ),
    "embeddings": lambda x, h, e: [F.embedding(e % 5, TABLE), F.one_hot(e[0] % 3, 3), TABLE[torch.arange(n_of(h))]],
    "lookups": lambda x, h, e: [x[:, e[0], e[1]], h[:, e - 1], x[:, (k := torch.arange(n_of(h))), k], h[..., [3, -4]]],
    "a gather for each channel": lambda x, h, e: h.gather(1, h.argmax(1, keepdim=True)),
    "a softmax over edges": softmax_over_edges,
    "a dense matrix from edges": normalised,
    "the last write wins": lambda x, h, e: put(h.clone(), (0, e[0]), h[0, e[1]]),
    "writes through views": lambda x, h, e: [
        after(x.clone(), lambda y: y.diagonal(dim1=1, dim2=2).add_(h.mT)),
        after(x.clone(), lambda y: y[..., 1::2].mul_(3)),
        after(x.clone(), lambda y: y[0, :, :, 2].fill_diagonal_(5)),
        after(x.clone(), lambda y: y.permute(0, 3, 1, 2)[:, 0].zero_()),
        put(h.clone(), (0, 1), 7),
    ],
    "an empty tensor that is filled": lambda x, h, e: put(
        put(h.new_empty(*h.shape[:2], 5), (..., 4), 1), (..., slice(4)), h
    ),
    "attention with an empty row": lambda x, h, e: F.scaled_dot_product_attention(h, h, h, attn_mask=x[..., 0] > 0.3),
    "causal attention": lambda x, h, e: F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True),
    "products": lambda x, h, e: [h.mT @ h, h @ h.mT, h @ (h.mT @ h), x[0, ..., 0] @ h[0, :, 0], h[0] @ h[0, e[0]].T],
    "a product of other sides": lambda x, h, e: torch.einsum("bikc,bkjc->bijc", x, x[:, :, e[0]]),
    "distances": lambda x, h, e: ((h[:, :, None] - h[:, None]).square().sum(-1) + 1).sqrt(),
    "cdist": lambda x, h, e: [torch.cdist(h, 2 * h), torch.cdist(h, h[:, e[0]], p=1)],
    "adaptive pools": lambda x, h, e: [F.adaptive_avg_pool1d(h.mT, 1), F.adaptive_avg_pool2d(x.movedim(3, 1), 1)],
    "a recurrent cell": lambda x, h, e: torch.gru_cell(h[0], x[0].mean(1), *[TABLE[:12].to(h.dtype)] * 2),
    "a single row": lambda x, h, e: [
        h[0, 0],
        h[0] - h[0, -1],
        TABLE[e[0, :1]],
        h[:, e[0, 0]],
        x[..., e[0, 0], :],
        x[0, h[0, :, 0].argmax(), e[1, 0]],
    ],
    "a table of positions": lambda x, h, e: [h + TABLE[: n_of(h)], x[..., 0] + (TABLE @ TABLE.T)[: n_of(h), : n_of(h)]],
    "a row for padding": lambda x, h, e: [
        torch.cat([h[0], torch.zeros(1, 4)])[torch.where(e > 1, e, n_of(h))],
        torch.cat([h[0], torch.ones(1, 4)])[e - 1],
        torch.cat([TABLE[None, :2], h], 1).index_select(1, e[0] + 1),
    ],
    "what is not finite stays in its row": lambda x, h, e: [
        torch.zeros_like(h).index_add(1, e[1], (y := h.relu() / h.abs().floor())[:, e[0]]).nan_to_num(1, 2, 3),
        torch.zeros_like(h).index_add(1, e[1], h.relu().log()[:, e[0]]).clamp(min=-9),
        y.nan_to_num(1, 2, 3).mean(1) + (1 / (torch.eye(n_of(h))[..., None] * (x.abs() + 1))).diagonal(0, 1, 2).sum(-1),
    ],
    "nested results": lambda x, h, e: {"a": (h, [x.sum()]), "b": e},
}
ON_ONNX = {
    "atan": lambda x, h, e: h.atan().sum(1),
    "convolution": lambda x, h, e: F.conv2d(x.permute(0, 3, 1, 2) + 1, FILTER.to(x.dtype), padding=1).mean((2, 3)),
    "topk": lambda x, h, e: (h - 9).topk(2, 1).values,
    "sort": lambda x, h, e: [h.sort(1).values.cumsum(1), h.sort(-1).values],
    "prod": lambda x, h, e: h.prod(1),
}
REFUSED = {
    "a slice along one of the item's sizes": lambda x, h, e: h[:, 1:].sum(1),
    "a join along one of the item's sizes": lambda x, h, e: torch.cat([h, h.mean(1, keepdim=True)], 1).amax(1),
    "median along one of the item's sizes": lambda x, h, e: h.median(1).values,
    "an index of truth values, whose shape depends on": lambda x, h, e: h[h > 0].sum(),
    "nonzero, whose shape depends on": lambda x, h, e: h.nonzero().sum(),
    "unique, whose shape depends on": lambda x, h, e: e.unique().sum(),
    "a number that depends on the item's values": lambda x, h, e: torch.ones(int(e.max()) + 1).sum() * h,
    "tolist of a tensor": lambda x, h, e: h * max(e[0].tolist()),
    "a branch that depends on the item's values": lambda x, h, e: h if h.sum() < 1e9 else -h,
    "a branch that depends on": lambda x, h, e: h * (2 if h.sum().item() > 300 else 1),
    "a branch that depends": lambda x, h, e: h * h[h > 9].max() if (h > 9).any() else h,
    "a branch that": lambda x, h, e: -h if (h > 9).any() and (x > 9).any() else h,
    "a branch": lambda x, h, e: h if (h < 9).all() else h[:, e[0] + 99],
    "draws random numbers": lambda x, h, e: F.dropout(h),
    "a loop over a size": lambda x, h, e: sum(h[:, k] for k in range(n_of(h))),
    "a size in an unusual formula": lambda x, h, e: h * math.sin(n_of(h)),
}


@pytest.mark.parametrize("name", NATIVE)
def test_on_every_backend(name):
    assert not foreign_in(check_everywhere(Step(NATIVE[name]), EXAMPLES, OTHERS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ONNX)
def test_what_has_no_kernel_gets_its_masks_in_onnx(name):
    declined = foreign_in(check_everywhere(Step(ON_ONNX[name]), EXAMPLES, OTHERS)).declined
    assert f"the operator {name}, in the module's own forward, at line " in str(declined)


@pytest.mark.parametrize("cause", REFUSED)
def test_the_rest_is_refused_with_its_line(cause):
    with pytest.raises(Declined, match=cause) as error:
        open_tensors(Step(REFUSED[cause]), EXAMPLES)
    assert error.value.cause.endswith(f"at line {REFUSED[cause].__code__.co_firstlineno} of test_operations.py")
    assert error.value.remedy
