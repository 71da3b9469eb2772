"""`export(module)`: the bundle answers as the user's own object does, or nothing is written and the cause is named."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from torch import nn

import own_modules as own
from graphkiln.export import build, export
from graphkiln.runtime import BackendUnavailable, CheckFailed, GraphkilnWarning, InputError, load, read_graphs, verify
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.train import PPGN, FactorEncoding, GraphEncoding, PPGNConfig, Target, collate, load_checkpoint
from support import long_only, random_graph, randomised

GRAPHS = [random_graph(np.random.default_rng(k), 3 + k % 6, features=True) for k in range(20)]
ENCODING = GraphEncoding.fit(GRAPHS)
TARGETS = [Target("a", 5, 2), Target("b", -1, 30)]
MODULES = own.hooked_ppgn, own.Attentive, own.PerNode, own.PerPair, own.OwnAggregation


def setting(kind):
    if kind is own.OwnAggregation:
        graphs = own.factor_graphs(20)
        return graphs, {"encoding": FactorEncoding.fit(graphs, symmetric=["f"]), "classes": ["no", "yes"]}
    names = {"classes": ["no", "yes"]} if kind is own.PerPair else {"targets": TARGETS}
    return GRAPHS, {"encoding": ENCODING} | names


def exported(module, folder, **more):
    arguments = {"encoding": ENCODING, "targets": TARGETS, "buckets": 1, "batch": 1} | more
    export(module, GRAPHS[:8], out=folder / "b", **arguments)
    return folder / "b"


class Around(nn.Module):
    """A sound network with one more step, on (B, n, 2)."""

    def __init__(self, step):
        super().__init__()
        self.read, self.tail = nn.Linear(ENCODING.channels, 2), nn.Sequential(nn.Identity(), step)

    def forward(self, x, mask):
        return self.tail(self.read(x.sum(2)))


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODULES, ids=lambda kind: kind.__name__)
def test_a_module_exports_verifies_and_builds(kind, tmp_path):
    """Those on graphs leak padding, and get their masks from the compiler."""
    graphs, arguments = setting(kind)
    module = randomised(kind(arguments["encoding"], leaks=kind is not own.OwnAggregation)).train()
    export(module, graphs[:12], out=tmp_path / "b", buckets=1, batch=3, **arguments)
    assert all(each.training for each in module.modules())
    assert {(each.dtype, each.requires_grad) for each in module.parameters()} == {(torch.float32, True)}

    result = verify(tmp_path / "b", threads=1, require="onnxruntime-cpu")
    assert result.passed
    [native] = (each for each in result.results if each.backend == "native-cpu")
    if kind is own.OwnAggregation:
        assert "padded tables, in the submodule `to_factors`" in native.reason
    else:
        assert native.status == "passed"
    with load(tmp_path / "b") as model:
        assert model.backend == ("onnxruntime-cpu" if kind is own.OwnAggregation else "native-cpu")
        assert (model.classes or model.targets) in {("no", "yes"), ("a", "b")}
        answers = model.predict(graphs[12:])
    for graph, answer in zip(graphs[12:], answers, strict=True):
        inputs = collate([graph], arguments["encoding"], dense=kind is not own.OwnAggregation)
        wanted = module.eval()(*inputs if isinstance(inputs, tuple) else [inputs])[0].detach().numpy()
        np.testing.assert_allclose((answer - [5, -1]) / [2, 30] if model.targets else answer, wanted, atol=1e-5)

    pytest.importorskip("tensorrt_rtx")
    assert build(tmp_path / "b", "tensorrt-rtx").engines == 2


def test_a_module_with_no_program_that_leaks_padding_is_refused_with_the_layer_named(tmp_path):
    graphs, arguments = setting(own.OwnAggregation)
    module = randomised(own.OwnAggregation(arguments["encoding"], leaks=True))
    with pytest.raises(CheckFailed, match=r"padding changes .* moved is `to_variables`\. .* Multiply by the mask"):
        export(module, graphs, out=tmp_path / "b", buckets=1, **arguments)
    assert not list(tmp_path.iterdir())


def looped(x):
    """It has no program."""
    return torch.stack([row.tanh() for row in x.unbind(1)], 1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: nn.functional.dropout(x, 0.3), "chance"),
        (lambda x: looped(x) + x.mean(0), "the rest of the batch"),
        (lambda x: looped(x) + 1e-5 * x.mean(1, keepdim=True), "padding"),  # Far below the tolerance of parity.
    ],
)
def test_whatever_else_moves_its_answer_is_named(function, cause, tmp_path):
    torch.manual_seed(0)
    with pytest.raises(CheckFailed, match=rf"own, {cause} changes .* moved is `tail.1`\. "):
        exported(randomised(Around(Step(function))), tmp_path)


class Maskless(nn.Module):
    def __init__(self):
        super().__init__()
        self.read = nn.Linear(ENCODING.channels, 2)

    def forward(self, x):
        y, n = self.read(x), x.shape[1]
        return ((y - y.mean(0).amax()).sum((1, 2)) / (n * (n - 1))).squeeze()


def test_a_module_may_have_no_mask_squeeze_its_batch_and_fail_on_one_node(tmp_path):
    module = randomised(Maskless())
    with load(exported(module, tmp_path, batch=4), "onnxruntime-cpu") as model:
        wanted = [module(collate([graph], ENCODING, dense=True)[0]).detach() for graph in GRAPHS]
        np.testing.assert_allclose((model.predict(GRAPHS) - [5, -1]) / [2, 30], wanted, atol=1e-5)
        model.predict([random_graph(np.random.default_rng(0), 2, features=True)])
        with pytest.raises(InputError, match="has 1 nodes, and the bundle needs at least 2"):
            model.predict([random_graph(np.random.default_rng(0), 1, features=True)])
    assert verify(tmp_path / "b", threads=1, data=GRAPHS, original=module).passed


@pytest.mark.parametrize("masked", [lambda x: x.masked_fill(x < 0, -1e9), lambda x: x - 1e4 * torch.tensor([0, 1])])
def test_huge_outputs_cannot_hide_a_leak_in_the_others(masked, tmp_path):
    with pytest.raises(CheckFailed, match=r"a size of 1e\+0[49] or more, .* Mask a logit with -30"):
        exported(randomised(Around(Step(lambda x: masked(x + 0.1 * x.mean(1, keepdim=True))))), tmp_path)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes = {}

    def forward(self, x):
        if (n := int(x.shape[1])) not in self.eyes:
            self.eyes[n] = torch.eye(n)
        return self.eyes[n] @ x


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.calls = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * x[0, 0]
        return x - self.mean


@pytest.mark.slow
def test_a_cache_spoils_neither_the_trace_nor_the_module(tmp_path):
    exported(randomised(Around(step := Cached())), tmp_path)
    assert step.eyes == {}


def test_a_module_that_is_refused_for_its_state_gets_that_back(tmp_path):
    with pytest.raises(CheckFailed, match="leave no state behind"):
        exported(randomised(Around(step := Running())), tmp_path)
    assert [(x.dtype, bool(x.any())) for x in step.buffers()] == [(torch.float32, False)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("change", ["no bias", pytest.param("wider", marks=long_only)])
def test_a_ppgn_with_other_tensors_is_a_module_of_ones_own(change, tmp_path):
    network = PPGN(PPGNConfig(width=4, blocks=1), ENCODING.channels, 2)
    if change == "wider":
        network.blocks[0].m1[0], network.blocks[0].m1[1] = nn.Linear(ENCODING.channels, 9), nn.Linear(9, 4)
    else:
        network.blocks[0].m4_input.bias = None
    with load(exported(randomised(network), tmp_path)) as model:
        wanted = network(collate(GRAPHS[8:], ENCODING)).detach().numpy() * [2, 30] + [5, -1]
        np.testing.assert_allclose(model.predict(GRAPHS[8:]), wanted, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.digamma, r"the operator \S*digamma"),
        (lambda x: x if x.abs().max() < 1e9 else -x, "a branch that depends on the item's values"),
    ],
)
def test_what_onnx_cannot_take_is_named_with_its_submodule(function, message, tmp_path):
    with pytest.raises(CheckFailed, match=f"{message}.*, in the submodule `tail.1`"):
        exported(randomised(Around(Step(function))), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_what_tensorrt_cannot_take_is_named_with_its_submodule(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    module = randomised(
        Around(Step(lambda x: x * torch.linalg.det(x[..., None] * x[..., None, :] + torch.eye(2))[..., None]))
    )
    with pytest.warns(GraphkilnWarning, match="cannot take the operator Det, in the submodule `tail.1`"):
        bundle = exported(module, tmp_path)
    with pytest.raises(CheckFailed, match=r"tail\.1/.*Det"):
        build(bundle, "tensorrt-rtx")


@long_only
def test_code_that_needs_its_sizes_as_numbers_is_traced_for_each_bucket(tmp_path):
    module = randomised(Around(Step(looped)))
    assert verify(exported(module, tmp_path, batch=2), threads=1).passed


@pytest.mark.slow
def test_a_module_in_half_precision_and_what_needs_its_code(tmp_path, cli):
    bundle = exported(randomised(own.Attentive(ENCODING, leaks=False)), tmp_path, precision=["fp32", "fp16"])
    errors = {r.precision: r.max_error for r in verify(bundle, threads=1).results if r.status == "passed"}
    assert errors["fp32"] < 1e-4 < errors["fp16"]
    assert cli("inspect", bundle, "--json").json["task"]["model"] == {"module": "own_modules.Attentive"}
    line = {key: np.asarray(value).tolist() for key, value in dataclasses.asdict(GRAPHS[5]).items()}
    (data := tmp_path / "graphs.jsonl").write_text(json.dumps(line | {"a": 1, "b": 2}))
    assert cli("evaluate", bundle, "--data", data).status == 0
    for command, *flags in (
        ("verify", "--data", data),
        ("bench", "--data", data),
        ("build", "--backend", "inductor-cpu"),
        ("export", "--data", data, "--out", tmp_path / "again"),
    ):
        result = cli(command, bundle, *flags)
        assert (result.status, "none of the code of own_modules.Attentive" in result.err) == (3, True), result.err
    with pytest.raises(BackendUnavailable, match="none of the code"):
        load_checkpoint(bundle)


def test_an_unchanged_ppgn_keeps_our_kernels_and_a_data_sets_molecules_stay_molecules(tmp_path):
    pytest.importorskip("rdkit")
    (tmp_path / "m.csv").write_text("smiles,logS\nCCO,1\nCCN,2\nc1ccccc1,\nCC(=O)O,4\n")
    data = read_graphs(tmp_path / "m.csv", hydrogens=True)
    np.testing.assert_equal(data[1:3].values("LogS"), [[2], [np.nan]])
    encoding = GraphEncoding.fit(data)
    network = randomised(PPGN(PPGNConfig(width=4, blocks=1), encoding.channels, 1))
    export(
        network, data[[0, 1, 3]], out=tmp_path / "b", encoding=encoding, targets=[Target("logS")], buckets=1, batch=1
    )
    with load(tmp_path / "b", "native-cpu") as model:
        np.testing.assert_allclose(model.predict(["OCC"]), network(collate(data[:1], encoding)).detach(), atol=1e-5)
    assert open_bundle(tmp_path / "b").checkpoint_manifest().readings
    assert verify(tmp_path / "b", "native-cpu", threads=1).passed


@pytest.mark.parametrize(
    ("module", "change", "message"),
    [
        (nn.Linear(3, 2), {}, r"module\(\*collate\(graphs, encoding, dense=True\)\) raises RuntimeError"),
        (Around(Step(lambda x: (x, x))), {}, "gives a tuple"),
        (Around(Step(lambda x: x[..., 0, 0])), {}, r"the shape \(1,\), and not \(1, 2\)"),
        (Around(nn.Identity()), {"targets": TARGETS[:1]}, r"the shape \(1, 8, 2\), and not \(1, 8, 1\)"),
        (Around(nn.Identity()).double(), {}, r"read.weight is torch.float64 .* module.cpu\(\).float\(\)"),
        (Around(nn.Identity()), {"encoding": None}, "needs the encoding"),
        (Around(nn.Identity()), {"classes": [0, 1]}, "either classes"),
        (Around(nn.Identity()), {"targets": ["a", "b"]}, "a list such as"),
        (Around(Step(looped)), {"precision": "int8"}, "int8 needs a program"),
        ("a/checkpoint", {}, "only with a module"),
    ],
)
def test_a_wrong_call_is_explained(module, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        exported(module, tmp_path, **change)
