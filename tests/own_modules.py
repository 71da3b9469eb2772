"""Networks as users write them, in plain PyTorch. Each has a version that `leaks` padding, at one known place."""

import numpy as np
import torch
from torch import nn

from graphkiln.runtime import FactorGraph
from graphkiln.train import PPGN, PPGNConfig
from support import randomised


def pair_mask(mask):
    return (mask[:, :, None] * mask[:, None, :])[..., None]


def hooked_ppgn(encoding, leaks):
    """The hooks hold a tensor that is no part of the module, and the module itself."""
    network, gain = PPGN(PPGNConfig(width=8, blocks=2, sum_scale=0.3), encoding.channels, 2), torch.linspace(1, 2, 8)
    network.blocks[0].register_forward_hook(lambda _, inputs, y: y.tanh() @ gain.diag())
    network.register_forward_hook(lambda _, inputs, y: y + network.heads[0][0].bias)
    if leaks:
        network.blocks[1].m4_product.register_forward_hook(lambda _, inputs, y: y - y.mean(1, keepdim=True))
    return network


class Product(nn.Module):
    def __init__(self, channels, width, leaks=False):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(channels, width), nn.GELU()) for _ in range(2))
        self.mix, self.leaks = nn.Linear(channels + width, width), leaks

    def forward(self, x, mask):
        left = self.left(x) if self.leaks else self.left(x) * pair_mask(mask)
        return self.mix(torch.cat([x, torch.einsum("bikc,bkjc->bijc", left, self.right(x))], -1))


class AttentionPool(nn.Module):
    def __init__(self, width, leaks):
        super().__init__()
        self.score, self.leaks = nn.Linear(width, 1), leaks

    def forward(self, nodes, mask):
        scores = self.score(nodes).float()
        scores = scores if self.leaks else scores.masked_fill(mask[..., None] == 0, -torch.inf)
        return (scores.softmax(1) * nodes).sum(1)


class Attentive(nn.Module):
    def __init__(self, encoding, leaks):
        super().__init__()
        self.block, self.norm, self.drop = Product(encoding.channels, 8), nn.LayerNorm(8), nn.Dropout(0.5)
        self.pool, self.head = AttentionPool(8, leaks), nn.Linear(8, 2)

    def forward(self, x, mask):
        nodes = self.drop(self.norm(self.block(x, mask))).diagonal(dim1=1, dim2=2).transpose(1, 2)
        return self.head(self.pool(nodes, mask))


class PerNode(nn.Module):
    def __init__(self, encoding, leaks):
        super().__init__()
        self.block, self.head, self.leaks = Product(encoding.channels, 8), nn.Linear(8, 2), leaks
        self.register_buffer("temperature", torch.tensor(0.7), persistent=False)

    def forward(self, x, mask):
        rows = (self.block(x, mask) * pair_mask(mask)).sum(2)
        return self.head(rows / (x.shape[1] if self.leaks else mask.sum(1)[:, None, None])) / self.temperature


class PerPair(nn.Module):
    def __init__(self, encoding, leaks):
        super().__init__()
        self.blocks = nn.ModuleList([Product(encoding.channels, 8), Product(8, 8, leaks)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x, mask):
        for block in self.blocks:
            x = block(x, mask).tanh()
        return self.head((x + x.transpose(1, 2)).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class SoftMaximum(nn.Module):
    """Over the rows that `index` (B, R, K) picks."""

    def __init__(self, leaks=False):
        super().__init__()
        self.leaks = leaks

    def forward(self, rows, index, real):
        picked = rows[torch.arange(rows.shape[0])[:, None, None], index.long()].exp()
        return (1 + (picked if self.leaks else picked * real[..., None]).sum(2)).log()


class OwnAggregation(nn.Module):
    def __init__(self, encoding, leaks):
        super().__init__()
        self.variable, self.factor = (nn.Linear(width, 8) for width in encoding.widths)
        self.to_factors, self.to_variables, self.head = SoftMaximum(), SoftMaximum(leaks), nn.Linear(8, 2)

    def forward(self, tables):
        f = self.variable(tables["variable_features"])
        g = self.factor(tables["features0"]) + self.to_factors(f, tables["members0"], tables["member_mask0"])
        return self.head(f + self.to_variables(g.tanh(), tables["incidence0"][..., 0], tables["incidence_mask0"]))


def factor_graphs(count, seed=0):
    rng, graphs = np.random.default_rng(seed), []
    for n in rng.integers(3, 9, count):
        scopes = [rng.permutation(n)[: rng.integers(1, 4)] for _ in range(n)]
        graphs.append(FactorGraph(n, {"f": {"scopes": scopes, "features": rng.random(n)}}, rng.normal(size=(n, 2))))
    return graphs


# With no masks, and signatures of their own. Each comes with a function that makes an example of n nodes.


def adjacency(n):
    return (torch.rand(n, n, generator=torch.Generator().manual_seed(n)) < 0.4).float().tril(-1)


def channels_first(n):
    edges = adjacency(n) + adjacency(n).T
    return torch.stack([edges, edges.sum(0).diag(), (torch.arange(n) % 2.0).diag()])[None]


class Convolutional(nn.Module):
    """Its pool takes a maximum over the whole batch."""

    def __init__(self, width=16):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Conv2d(3, width, 1), nn.ReLU()) for _ in range(2))
        self.blocks = nn.Sequential(nn.Conv2d(3 + width, width, 1), nn.ReLU(), nn.Conv2d(width, width, 1))
        self.head = nn.Linear(2 * width, 2)

    def forward(self, x):
        x = self.blocks(torch.cat([x, self.left(x) @ self.right(x)], 1))
        beside = x - (x.max() - x.min()) * torch.eye(x.shape[-1])
        return self.head(torch.cat([x.diagonal(dim1=2, dim2=3).amax(2), beside.amax(3).amax(2)], 1))


def noisy(n):
    x = torch.rand(1, n, n, 3, generator=(generator := torch.Generator().manual_seed(n)))
    return x + x.transpose(1, 2), torch.ones(1, n, n, 1), torch.rand(1, generator=generator)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.level, self.norm, self.write = (
            nn.Linear(3, 8),
            nn.Linear(2, 8),
            nn.LayerNorm(8),
            nn.Linear(8, 1),
        )

    def forward(self, x, mask, noise):
        assert torch.equal(x, x.transpose(1, 2)) and (x.sum(-1) < 6).all()
        level = self.level(torch.stack([noise.sin(), noise.cos()], -1))
        y = self.norm(self.read(x) + level[:, None, None]).relu() * mask
        return self.write(torch.einsum("bikc,bkjc->bijc", y, y) / mask[:, 0, :, 0].sum().sqrt())


def tables(n):
    generator, counts = torch.Generator().manual_seed(n), (n + n % 3, 2 * n)
    return {
        "variables": torch.randn(1, 3, n, generator=generator),
        "factors": [
            {
                "members": torch.randint(n, (count, 2 + k), generator=generator),
                "kinds": torch.rand(count, 2 + k, 2, generator=generator),
            }
            for k, count in enumerate(counts)
        ],
        "count": n,
        "how": "max",
    }


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.read = nn.Sequential(nn.Conv1d(3, 16, 1), nn.InstanceNorm1d(16, 0.01), nn.LeakyReLU(inplace=True))
        self.write = nn.Linear(8, 2)

    def forward(self, variables, *, factors, count, how="mean"):
        rows, found = self.read(variables)[0].T, []
        for each in factors:
            messages = (rows[each["members"]].unflatten(-1, (8, 2)) @ each["kinds"][..., None])[..., 0]
            found.append(self.write(messages.amax(1) if how == "max" else messages.mean(1)) / count)
        return {"variables": (rows.T, rows.argmax(1)), "factors": found}


def edge_list(n):
    edges = (adjacency(n) + adjacency(n).T).nonzero().T
    return torch.arange(n) % 3, edges[:, : edges.shape[1] * (n > 2)]


class Gin(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3, 8), nn.Linear(8, 2)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(2))

    def forward(self, labels, edge_index):
        h, (source, target) = self.embed(labels), edge_index
        for layer in self.layers:
            h = layer(1.1 * h + torch.zeros_like(h).index_add_(0, target, h[source]))
        return self.head(h.sum(0))


def trained_gin():
    return randomised(Gin())
