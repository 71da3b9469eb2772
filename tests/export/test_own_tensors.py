"""`export(module, examples)`: any signature, from the examples to each tool that takes the bundle."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

import own_modules as own
from graphkiln.export import build, export
from graphkiln.runtime import CheckFailed, GraphkilnWarning, InputError, load, verify
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.store.bundle import open_bundle
from support import edit_manifest, edit_onnx, long_only, randomised, weight_of

KINDS = {
    own.Convolutional: own.channels_first,
    own.Denoiser: own.noisy,
    own.Factors: own.tables,
    own.Gin: own.edge_list,
}
FEW = {"buckets": 1, "batch": 1}


def answer(module, example):
    with torch.no_grad():
        found = (
            module(**example)
            if isinstance(example, dict)
            else module(*example)
            if type(example) is tuple
            else module(example)
        )
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, found)


def assert_answers(model, module, examples):
    for answers in (model.predict(examples), [model.predict([example])[0] for example in examples]):
        (found, nesting), (wanted, theirs) = map(tree_flatten, (answers, [answer(module, x) for x in examples]))
        assert nesting == theirs
        for ours, exact in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours, exact, atol=2e-5, rtol=2e-5, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_it_answers_as_the_module_does_on_sizes_that_it_has_not_seen(kind, tmp_path):
    module, make = randomised(kind()), KINDS[kind]
    export(module, list(map(make, (3, 5, 7, 12))), out=tmp_path / "b", buckets=1, batch=4)
    for backend in ("native-cpu", "onnxruntime-cpu"):
        with load(tmp_path / "b", backend, threads=1) as model:
            assert_answers(model, module, list(map(make, (4, 6, 8, 10, 11, 12))))
    pytest.importorskip("tensorrt_rtx")
    assert build(tmp_path / "b", "tensorrt-rtx").engines == 2


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(75, 2)

    def forward(self, x):
        return self.head((x @ x).flatten(1))


@pytest.mark.parametrize("kind", [own.Convolutional, Flattening])
def test_one_size_alone_is_one_fixed_shape(kind, tmp_path):
    export(module := randomised(kind()), [own.channels_first(5)], out=tmp_path / "b", **FEW)
    with load(tmp_path / "b", "native-cpu") as model:
        assert_answers(model, module, [torch.rand(1, 3, 5, 5, generator=torch.Generator().manual_seed(0))])
        with pytest.raises(InputError, match=r"examples of several sizes|must have \(1, 3, 5, 5\)"):
            model.predict([own.channels_first(6)])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (own.edge_list(1), "has 1 entries along dimension 0 of labels, and the bundle needs at least 2"),
        ((np.zeros(40, int), [[0], [1]]), "has 40 entries along dimension 0 of labels, .* at most 12; .* --max-nodes"),
        (([0, 1, 2], [[0, 1], [1, 3]]), r"edge_index\[1, 1\] is 3, and must be from 0 to 2"),
        (([0, 1, 2], [[0, -1], [1, 2]]), r"edge_index\[0, 1\] is -1"),
        (([0, 3], [[0], [1]]), r"labels\[1\] is 3, and must be from 0 to 2"),
        (([0, 0.5], [[0], [1]]), r"labels\[1\] is 0.5"),
        (([0, 1], [[0, 1]]), r"edge_index has the shape \(1, 2\), and must have \(2, 2\)"),
        (([0, 1],), "1 of the module's 2 arguments: labels, edge_index"),
        (
            {"labels": [0, 1], "edges": [[0], [1]]},
            "has the keys labels, edges, and must have the keys labels, edge_index",
        ),
        ((["C", "N"], [[0], [1]]), "labels must hold numbers"),
    ],
)
def test_a_bad_item_is_refused_in_the_users_words(gin, item, message):
    with load(gin) as model, pytest.raises(InputError, match=f"^item 1: .*{message}"):
        model.predict([own.edge_list(5), item])


def test_a_setting_must_stay_as_it_was_exported(tmp_path):
    export(randomised(own.Factors()), list(map(own.tables, (3, 4, 5))), out=tmp_path / "b", **FEW)
    with load(tmp_path / "b") as model:
        for change, message in (
            ({"how": "mean"}, "how is 'mean', and must be 'max'"),
            ({"count": 9}, "must be 4, the size"),
        ):
            with pytest.raises(InputError, match=message):
                model.predict([own.tables(4) | change])


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (own.channels_first(3), r"give \[example\]"),
        ([own.noisy(3)[:2]], r"example 0: it does not fit forward\(x, mask, noise\)"),
        (
            [own.noisy(3), (*own.noisy(4)[:2], torch.zeros(1, 1))],
            "noise has 1 dimensions in one example, and 2 in another",
        ),
        (
            [own.noisy(3), (torch.rand(1, 4, 4, 3), *own.noisy(4)[1:])],
            r"example 1: .* AssertionError at line \d+ of own_modules",
        ),
        ([(*own.noisy(3)[:2], torch.tensor([torch.nan]))], r"example 0: noise\[0\] is nan"),
        ([(*own.noisy(3)[:2], object())], "noise is of the type object"),
    ],
)
def test_wrong_examples_are_explained(examples, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(own.Denoiser(), examples, out=tmp_path / "b")


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Embedding(9, 3)

    def forward(self, x, other):
        return self.function(self.table, x, other)


def with_edges(n, edges):
    generator = torch.Generator().manual_seed(n)
    return torch.rand(n, 3, generator=generator), torch.randint(n, (2, edges), generator=generator)


SMALL = [with_edges(*sizes) for sizes in ((1, 0), (4, 3), (8, 9))]
STAR = with_edges(8, 1)[0], torch.zeros(2, 10, dtype=torch.long)


@pytest.mark.filterwarnings("ignore:the module fails on some invented items")
@pytest.mark.parametrize(
    ("function", "beyond"),
    [
        (lambda table, x, e: x + table(torch.arange(len(x))), with_edges(10, 5)),
        (lambda table, x, e: x + table(torch.zeros(len(x)).index_add(0, e[0], torch.ones(e.shape[1])).long()), STAR),
        (lambda table, x, e: x + table(((10 * x[:, 0]).long() * 100_003) % 7), (100 * STAR[0], STAR[1])),
    ],
    ids=["positions", "degrees", "a hash"],
)
def test_what_is_out_of_range_inside_the_module_gets_no_answer(function, beyond, tmp_path):
    export(module := Step(function), SMALL, out=tmp_path / "b", **FEW)
    for backend in ("native-cpu", "onnxruntime-cpu"):
        with load(tmp_path / "b", backend) as model:
            assert_answers(model, module, [with_edges(6, 7)])
            with pytest.raises(CheckFailed, match="an index that is out of range or a whole number"):
                model.predict([beyond])


def kept_apart(table, x, t):
    earlier = t
    earlier -= 1
    return x * t + earlier


@pytest.mark.parametrize(
    ("function", "examples"),
    [
        (lambda table, x, e: x if not e.numel() else x + x.mean(0), SMALL),
        (lambda table, x, e: x / min(1 + e.shape[1] / len(x), 6), SMALL),
        (lambda table, x, t: x * (t / 1000 if isinstance(t, int) else t), [(x, 9 + len(x)) for x, _ in SMALL]),
        (kept_apart, [(x, 0.1 * len(x)) for x, _ in SMALL]),
    ],
    ids=["no edges", "few nodes and many edges", "a number's type", "a number that is not overwritten"],
)
def test_what_raising_cannot_see_is_refused(function, examples, tmp_path):
    with pytest.raises(CheckFailed, match="takes another course on"):
        export(Step(function), examples, out=tmp_path / "b", **FEW)


@pytest.mark.parametrize(
    ("function", "examples", "other"),
    [
        (lambda table, x, e: x.sum(0) / max(len(x) - 1, 1) / max(e.shape[1], 1), SMALL, with_edges(1, 2)),
        (lambda table, x, t: x + table.weight[t], [(x, len(x) // 2) for x, _ in SMALL], (SMALL[1][0], 8)),
        (
            lambda table, x, d: x + table(d + 1),
            [(x, torch.arange(len(x))) for x, _ in SMALL],
            (SMALL[0][0], torch.tensor([-1])),
        ),
    ],
    ids=["a guard for one node", "a number as an index", "a shifted index"],
)
def test_what_the_examples_do_not_show_is_found(function, examples, other, tmp_path):
    export(module := Step(function), examples, out=tmp_path / "b", **FEW)
    with load(tmp_path / "b") as model:
        assert_answers(model, module, [*examples, other])


def stored(folder, items):
    np.savez(
        folder / "items.npz",
        **{
            f"g{k}/{name}": x
            for k, item in enumerate(items)
            for name, x in zip(("labels", "edge_index"), item, strict=True)
        },
    )
    return folder / "items.npz"


def test_predict_reads_npz_and_json_lines(gin, cli, tmp_path):
    items, module = list(map(own.edge_list, (2, 6, 7))), own.trained_gin()
    wanted = [answer(module, item) for item in items]
    assert cli("predict", gin, stored(tmp_path, items), "--out", tmp_path / "out.npz").status == 0
    with np.load(tmp_path / "out.npz") as found:
        np.testing.assert_allclose([found[f"g{k}/output"] for k in range(3)], wanted, atol=1e-5)

    np.savez(tmp_path / "one.npz", *items[1])
    np.savez_compressed(tmp_path / "stack.npz", Labels=[items[1][0]] * 2, edge_index=[items[1][1]] * 2)
    (tmp_path / "a.jsonl").write_text(json.dumps({"labels": items[1][0].tolist(), "edge_index": items[1][1].tolist()}))
    for file, count in (("one.npz", 1), ("stack.npz", 2), ("a.jsonl", 1)):
        rows = map(json.loads, cli("predict", gin, tmp_path / file, "--json").out.splitlines())
        np.testing.assert_allclose([row["output"] for row in rows], [wanted[1]] * count, atol=1e-5)
    assert cli("predict", gin, tmp_path / "one.npz").out.startswith('id,output\n0,"[')


def test_a_bad_npz_is_explained(gin, cli, tmp_path):
    np.savez(tmp_path / "names.npz", x=[0], edges=[0])
    np.savez(tmp_path / "pickled.npz", labels=np.array([{}]), edge_index=[0])
    (tmp_path / "cut.npz").write_bytes(stored(tmp_path, [own.edge_list(5)]).read_bytes()[:-40])
    for name, message in (
        ("names", "'labels' is missing: it has x, edges"),
        ("pickled", "np.savez"),
        ("cut", "np.savez"),
    ):
        result = cli("predict", gin, tmp_path / f"{name}.npz")
        assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_read_or_refused_and_never_a_crash(gin, save, tmp_path):
    save(file := tmp_path / "a.npz", *own.edge_list(5))
    sound, codec, rng, refused = np.fromfile(file, np.uint8), open_bundle(gin).codec, np.random.default_rng(0), 0
    for _ in range(500):
        damaged = sound.copy()
        damaged[rng.integers(len(sound), size=2)] = rng.integers(256, size=2)
        damaged.tofile(file)
        try:
            list(codec.read(file, ReadOptions()))
        except InputError:
            refused += 1
    assert 250 < refused < 500


def test_inspect_shows_the_signature(gin, cli):
    assert "edge_index, int64 (2, size1)" in cli("inspect", gin).out


@pytest.mark.slow
def test_given_the_module_again_it_verifies_other_data_and_is_timed(gin, cli, tmp_path):
    data = "--data", stored(tmp_path, list(map(own.edge_list, (4, 6, 7, 8))))
    assert "--module package:factory" in cli("verify", gin, *data).err
    assert cli("verify", gin, *data, "--module", "own_modules:trained_gin").status == 0
    flags = "--module", "own_modules:trained_gin", "--peers", "onnx", "--repeats", 1, "--quick", "--json"
    names = [row["name"] for row in cli("bench", gin, *data, *flags).json["results"]]
    assert names == ["native-cpu", "onnxruntime-cpu", "eager PyTorch", "plain ONNX"]
    assert "No module named" in cli("verify", gin, "--module", "nowhere:make").err


def test_the_first_submodule_that_diverges_is_named(gin, copy):
    module = own.trained_gin()
    module.layers[1][0].weight.data *= 1.01
    with pytest.warns(GraphkilnWarning, match="layers.1.0.weight is not the one that was exported"):
        result = verify(gin, "onnxruntime-cpu", original=module, data=list(map(own.edge_list, (4, 6, 7))))
    assert {failure.block for failure in result.failures} == {"layers.1.0"}
    assert verify(gin).passed

    def change(graph):
        weight = weight_of(graph, [8, 8], 1)
        weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * np.float32(1.01)).tobytes()

    edit_onnx(changed := copy(gin), "*", change)
    edit_manifest(changed)
    assert {failure.block for failure in verify(changed, "onnxruntime-cpu").failures} == {"layers.1.0"}


@pytest.mark.slow
def test_one_onnx_file_has_the_modules_own_inputs(gin, cli, tmp_path):
    written = cli("onnx", gin, "--out", tmp_path / "m.onnx", "--nodes", 10, "--batch", 3, "--json").json
    feeds = {name: np.zeros(spec["shape"], spec["type"]) for name, spec in written["inputs"].items()}
    assert list(feeds) == ["labels", "edge_index", "sizes"]
    labels, edges = own.edge_list(7)
    feeds["labels"][:, :7], feeds["edge_index"][:, :, : edges.shape[1]], feeds["sizes"][:] = (
        labels,
        edges,
        (7, edges.shape[1]),
    )
    feeds["labels"][0, 7:], feeds["edge_index"][1, 0, 0], feeds["sizes"][2, 0] = 99, 7, 11
    [found] = ort.InferenceSession(tmp_path / "m.onnx").run(["output"], feeds)
    np.testing.assert_allclose(found, [answer(own.trained_gin(), (labels, edges)), *[[np.nan] * 2] * 2], atol=1e-5)


class Arctangent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.second(self.first(x).atan() - x.mean())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*only emulates")
def test_lower_precisions_and_an_operator_with_no_kernel(cli, tmp_path):
    examples, module = (
        [torch.randn(n, 8, generator=torch.Generator().manual_seed(n)) for n in range(4, 14)],
        randomised(Arctangent()),
    )
    with pytest.warns(GraphkilnWarning, match=r"native backends .* the operator atan, .* line \d+ of test_own_tensors"):
        export(module, examples, out=tmp_path / "b", precision=["fp32", "fp16", "int8"], buckets=1, batch=2)
    errors = {each.precision: each.max_error for each in verify(tmp_path / "b").results if each.status == "passed"}
    assert errors["fp32"] < 1e-4 < min(errors["fp16"], errors["int8"])
    for precision in ("fp32", "int8"):
        out = tmp_path / f"{precision}.onnx"
        assert cli("onnx", tmp_path / "b", "--out", out, "--nodes", 11, "--precision", precision).status == 0
        assert (b"QuantizeLinear" in out.read_bytes()) == (precision == "int8")


@long_only
def test_one_fixed_shape_needs_no_program(tmp_path):
    class Resized(nn.Module):
        def forward(self, x):
            return x.unfold(2, 2, 1).amax(-1)

    with pytest.warns(GraphkilnWarning, match="unfold"):
        export(Resized(), [torch.rand(2, 3, 5) for _ in range(3)], out=tmp_path / "b")
    assert [bucket.batch for bucket in open_bundle(tmp_path / "b").manifest.buckets] == [1]


def test_a_refusal_is_a_few_lines_with_the_users_own(tmp_path):
    class Selecting(own.Gin):
        def forward(self, labels, edge_index):
            return super().forward(labels, edge_index[:, edge_index[0] < edge_index[1]])

    with pytest.raises(CheckFailed) as error:
        export(Selecting(), list(map(own.edge_list, (4, 5, 9))), out=tmp_path / "b")
    assert str(error.value) == (
        "no bundle was written, because of an index of truth values, whose shape depends on the item's values, in the "
        f"module's own forward, at line {Selecting.forward.__code__.co_firstlineno + 1} of test_own_tensors.py; "
        "keep every entry, and leave some out with torch.where or a mask"
    )


def test_a_branch_on_a_large_size_is_found_with_its_line(tmp_path):
    module = Step(lambda table, x, e: 2 * x if len(x) == 128 else x + 1)
    with pytest.raises(CheckFailed, match=rf"of 128 entries .* at line {module.function.__code__.co_firstlineno} of"):
        export(module, SMALL, out=tmp_path / "b", max_nodes=200, **FEW)
