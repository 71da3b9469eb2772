"""A PyTorch Geometric loop of your own: train graphkiln's PPGN, save it, export it, and serve it.

The task is to count a graph's triangles, which no message-passing network can do.

    python examples/own_loop.py OUTPUT_FOLDER
"""

import sys
from pathlib import Path

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataListLoader
from torch_geometric.utils import dense_to_sparse

from graphkiln.export import export
from graphkiln.runtime import load
from graphkiln.train import PPGN, GraphEncoding, PPGNConfig, Target, collate, save_checkpoint


def random_graph() -> Data:
    n = int(torch.randint(6, 11, ()))
    upper = (torch.rand(n, n) < 0.4).triu(1).float()
    adjacency = upper + upper.T
    return Data(edge_index=dense_to_sparse(adjacency)[0], num_nodes=n, y=adjacency.matrix_power(3).trace() / 6)


def main(folder: Path) -> tuple[float, float]:
    """Returns the served model's mean error on new graphs, and that of always answering the mean."""
    torch.manual_seed(0)
    graphs, new = [random_graph() for _ in range(300)], [random_graph() for _ in range(50)]
    counts = torch.stack([graph.y for graph in graphs])
    target = Target("triangles", counts.mean().item(), counts.std().item())

    encoding = GraphEncoding.fit(graphs)
    network = PPGN(PPGNConfig(width=16, blocks=2, depth=1, pooling="sum", sum_scale=0.2), encoding.channels, outputs=1)
    optimiser = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(25):
        for batch in DataListLoader(graphs, batch_size=20, shuffle=True):
            wanted = (torch.stack([graph.y for graph in batch]) - target.mean) / target.deviation
            loss = (network(collate(batch, encoding))[:, 0] - wanted).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    save_checkpoint(network, folder / "triangles", encoding=encoding, targets=[target])
    export(folder / "triangles", graphs, out=folder / "triangles.kiln", buckets=4)
    with load(folder / "triangles.kiln") as model:
        answers = torch.from_numpy(model.predict(new)[:, 0])
    truth = torch.stack([graph.y for graph in new])
    return (answers - truth).abs().mean().item(), (target.mean - truth).abs().mean().item()


if __name__ == "__main__":
    print("mean error {:.2f} triangles; the mean alone gives {:.2f}".format(*main(Path(sys.argv[1]))))
