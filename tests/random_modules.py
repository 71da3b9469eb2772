"""Seeded random modules with no masks, and every backend on a module with no bundle around it."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from graphkiln.export.capture.foreign import foreign_in
from graphkiln.export.onnx.writers import program_writer
from graphkiln.export.tensors import open_tensors
from graphkiln.runtime.backends.onnxruntime.emulation import emulated
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.program.steps import noting
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import cover, pad
from programs import on_the_cpu, on_the_gpu_kernels
from stock import assert_close
from support import randomised


def example(n, width=4, seed=0):
    """On pairs, on nodes, and edges. Many pairs are alike, as a graph's are."""
    generator = torch.Generator().manual_seed(100 * seed + n)
    rows, nodes = torch.randn(3, width, generator=generator), torch.randn(n, width, generator=generator)
    kinds = torch.randint(3, (1, n, n), generator=generator)
    if n % 2:
        kinds, nodes = torch.minimum(kinds, kinds.mT) // 2, nodes[torch.arange(n) % 2]
    return rows[kinds], nodes[None], torch.randint(n, (2, 2 * n + n % 3), generator=generator)


def check_everywhere(module, examples, others, *, gpu=True):
    """Against the module itself, unpadded and in float64. Gives the program."""
    with noting() as notes:
        checkpoint, _, program = open_tensors(module, examples)
    assert all(notes.explains(x) for op in program.ops for x in op.fields.values() if isinstance(x, np.ndarray))
    codec, exact = checkpoint.task.codec, copy.deepcopy(module).double()
    items = [codec.accept(each) for each in others]
    wide = [
        tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x.clone(), x) for x in others
    ]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            expected = [[x.double().numpy() for x in tree_leaves(exact(*each))] for each in wide]
    finally:
        torch.set_default_dtype(torch.float32)

    def check(outputs):
        for item, flat, wanted in zip(items, outputs, expected, strict=True):
            found = tree_leaves(codec.returned(item, flat))
            assert [x.shape for x in found] == [x.shape for x in wanted]
            assert_close(found, wanted, 5e-5)

    encoded = list(map(codec.encode, items))
    bucket = Bucket("dense", len(items) + 1, {axis: n + 2 for axis, n in cover([x.sizes for x in items]).items()}, 0)
    model = emulated(program_writer(program, codec, bucket, "fp32").write(bucket))
    [rows] = ort.InferenceSession(model).run(None, pad(codec.forms["dense"], encoded, bucket.dims, bucket.batch))
    check([codec.output.unpadded(row, bucket.dims, item.sizes) for row, item in zip(rows, items, strict=False)])
    if not foreign_in(program):
        check(on_the_cpu(program, codec)(encoded))
        if gpu:
            check(on_the_gpu_kernels(program, codec, encoded))
    return program


class RandomModule(nn.Module):
    """Each step takes x (1, n, n, width), h (1, n, width) and the edges, and renews one of the first two."""

    def __init__(self, seed):
        super().__init__()
        self.rng, self.layers = np.random.default_rng(seed), nn.ModuleList()
        self.width = width = self.one_of([4, 8, 12, 32])
        kinds = [self.convolution, self.product, self.chunks, self.norm, self.norm, self.triangle, self.attention]
        kinds += [self.pooling, self.spreading, self.messages, self.neighbours, self.diagonal, self.propagation]
        self.steps = [(self.one_of(kinds)(), self.activation()) for _ in range(self.rng.integers(3, 8))]
        self.first, self.head = nn.ModuleList(nn.Linear(4, width) for _ in range(2)), nn.Linear(2 * width, 3)
        self.pool, self.outputs = self.reduction(), self.rng.permutation(3)[: self.rng.integers(1, 4)].tolist()
        randomised(self, seed)
        for layer in self.layers:
            if getattr(layer, "running_var", None) is not None:
                layer.running_var += torch.linspace(0, 1, width)
                layer.running_mean += torch.linspace(-0.3, 0.3, width)

    def forward(self, x, h, edges):
        x, h = self.first[0](x), self.first[1](h)
        for step, activation in self.steps:
            y = activation(step(self.layers, x, h, edges))
            x, h = ((x + y) * 0.7, h) if y.ndim == 4 else (x, (h + y) * 0.7)
        whole = self.head(torch.cat([self.pool(self.pool(x, 2), 1), self.pool(h, 1)], -1)).squeeze()
        return [(whole, h, x.permute(0, 3, 1, 2))[k] for k in self.outputs]

    def one_of(self, choices):
        return choices[self.rng.integers(len(choices))]

    def added(self, layer):
        """Its place, since a step must find the layers of whichever copy runs it."""
        return len(self.layers.append(layer)) - 1

    def activation(self):
        return self.one_of([F.relu, F.gelu, F.silu, F.leaky_relu, torch.sigmoid, torch.tanh, lambda x: x.softmax(-1)])

    def reduction(self):
        return self.one_of(
            [
                lambda x, k: x.mean(k),
                lambda x, k: x.sum(k) / x.shape[k],
                lambda x, k: x.sum(k) / x.shape[k] ** 0.5,
                lambda x, k: x.max(k).values,
                lambda x, k: x.amin(k),
                lambda x, k: x.logsumexp(k),
                lambda x, k: x.var(k, correction=0),
                lambda x, k: (x.softmax(k) * x).sum(k),
            ]
        )

    def convolution(self):
        k, turned = self.added(nn.Conv2d(2 * self.width, self.width, 1)), self.one_of([(0, 3, 1, 2), (0, 3, 2, 1)])
        return lambda layers, x, h, e: layers[k](torch.cat([x.permute(0, 3, 1, 2), x.permute(turned)], 1)).movedim(1, 3)

    def product(self):
        k, formula = self.added(nn.Linear(self.width, self.width)), self.one_of(["ik,kj", "ki,kj", "ik,jk", "jk,ki"])
        if self.rng.random() < 0.4:
            return lambda layers, x, h, e: (layers[k](x).movedim(3, 1) @ x.movedim(3, 1)).movedim(1, 3) / len(x[0])
        formula = "b{}c,b{}c->bijc".format(*formula.split(","))
        return lambda layers, x, h, e: torch.einsum(formula, layers[k](x), x) / x.size(1)

    def chunks(self):
        k, on_pairs = self.added(nn.Linear(self.width, 3 * self.width)), self.rng.random() < 0.5

        def step(layers, x, h, e):
            a, b, c = layers[k](x if on_pairs else h).chunk(3, -1)
            return a * b.sigmoid() + c

        return step

    def norm(self):
        width, on_pairs = self.width, self.rng.random() < 0.5
        batch, instance = (nn.BatchNorm2d, nn.InstanceNorm2d) if on_pairs else (nn.BatchNorm1d, nn.InstanceNorm1d)
        norms = [nn.LayerNorm(width, 0.01), nn.RMSNorm(width, 0.01), batch(width), instance(width, 0.01, affine=True)]
        norms += [batch(width, 0.01, track_running_stats=False), nn.GroupNorm(2, width, 0.01)]
        k, first = self.added(norms[which := self.rng.integers(len(norms))]), 1 if which > 1 else -1
        return lambda layers, x, h, e: layers[k]((x if on_pairs else h).movedim(-1, first)).movedim(first, -1)

    def triangle(self):
        k, heads = self.added(nn.Linear(self.width, 3 * self.width)), self.one_of([1, 2, 4])
        keys, values = (self.one_of(["ik", "kj", "jk", "ki"]) for _ in range(2))
        biased = self.rng.random() < 0.5

        def step(layers, x, h, e):
            query, key, value = layers[k](x).unflatten(-1, (3, heads, -1)).unbind(3)
            scores = torch.einsum(f"bijhd,b{keys}hd->bhijk", query, key) / query.shape[-1] ** 0.5
            scores = scores + x[..., :heads].permute(0, 3, 1, 2)[:, :, None] if biased else scores
            return torch.einsum(f"bhijk,b{values}hd->bijhd", scores.softmax(-1), value).flatten(3)

        return step

    def attention(self):
        k = self.added(nn.MultiheadAttention(self.width, 2, batch_first=True))
        weights, biased = self.rng.random(2) < 0.5

        def step(layers, x, h, e):
            return layers[k](h, h, h, need_weights=bool(weights), attn_mask=x[0, ..., 0] if biased else None)[0]

        return step

    def pooling(self):
        reduction, axis = self.reduction(), self.one_of([1, 2])
        return lambda layers, x, h, e: reduction(x, axis)

    def spreading(self):
        return self.one_of(
            [
                lambda layers, x, h, e: h[:, :, None] - h[:, None],
                lambda layers, x, h, e: torch.diag_embed(h.mT).permute(0, 2, 3, 1),
                lambda layers, x, h, e: x.transpose(1, 2) + torch.eye(x.shape[1])[..., None],
                lambda layers, x, h, e: x - x.mean((1, 2), keepdim=True),
            ]
        )

    def messages(self):
        k, how = self.added(nn.Linear(self.width, self.width)), self.one_of(["add", "sum", "mean", "amax", "amin"])
        own = self.rng.random() < 0.5

        def step(layers, x, h, e):
            sent = layers[k](h[:, e[0]] + x[:, e[0], e[1]])
            if how == "add":
                return torch.zeros_like(h).index_add_(1, e[1], sent)
            return h.scatter_reduce(1, e[1][None, :, None].expand_as(sent), sent, how, include_self=own)

        return step

    def neighbours(self):
        def step(layers, x, h, e):
            found = h.gather(1, e[0].view(1, -1, 1).repeat(1, 1, h.shape[2]))
            return h + found.mean(1, keepdim=True)

        return step

    def diagonal(self):
        return lambda layers, x, h, e: x.diagonal(dim1=1, dim2=2).mT

    def propagation(self):
        return lambda layers, x, h, e: x[..., 0].softmax(self.axis) @ h if self.axis else x[..., 1] @ h / h.shape[1]

    @property
    def axis(self):
        return len(self.steps) % 3
