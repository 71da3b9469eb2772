import itertools

import numpy as np
import pytest
import torch

from graphkiln.runtime.items.code import Code
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.train.networks.fgnn.layer import EdgeKind, FactorToVariable, Message, VariableToFactor
from graphkiln.train.networks.fgnn.structure import Structure
from graphkiln.train.tasks.decoding.baselines import sum_product
from graphkiln.train.tasks.decoding.channel import transmit
from graphkiln.train.tasks.decoding.codes import seeded_code
from support import randomised

KINDS = [EdgeKind("shared"), EdgeKind("position", 5), EdgeKind("type", 3), EdgeKind("features", 4, 2)]
VARIABLES, FACTORS, ARITY, WIDTH = 7, 4, 5, 3


def message_by_hand(message, g, f, position, t):
    """Q(t) M([g, f]) for one edge."""
    first = torch.cat([message.from_factor.weight, message.from_variable.weight], dim=1)
    m = (first @ torch.cat([g, f]) + message.from_factor.bias).relu()
    for layer in message.deeper:
        m = layer(m).relu()
    matrices = message.q.weight.view(message.kind.matrices, WIDTH, -1)
    if message.kind.q == "features":
        return sum(weight * q for weight, q in zip(message.mixture(t), matrices, strict=True)) @ m
    return matrices[{"shared": 0, "position": position, "type": t.argmax()}[message.kind.q]] @ m


def algorithm_1(to_factors, to_variables, scopes, g, f, t):
    def reduce(messages, how):
        return getattr(torch.stack(messages), how)(0) if messages else torch.zeros(WIDTH, dtype=f.dtype)

    new_g, arriving = [], [[] for _ in f]
    for k, own in enumerate(scopes):
        new_g.append([])
        for c, scope in enumerate(own):
            sent = [message_by_hand(to_factors[k], g[k][c], f[i], p, t[k][c, p]) for p, i in enumerate(scope)]
            new_g[k].append(reduce(sent, "amax"))
            for p, i in enumerate(scope):
                arriving[i].append(message_by_hand(to_variables[k], new_g[k][c], f[i], p, t[k][c, p]))
    return new_g, torch.stack([reduce(m, "amax" if to_variables.aggregate == "max" else "sum") for m in arriving])


def padded_structure(all_scopes, t, rng):
    """The tables of a batch, with random valid indices and NaN features in the padding."""
    tables = {
        "members": rng.integers(0, VARIABLES, (len(all_scopes), FACTORS, ARITY)),
        "member_mask": np.zeros((len(all_scopes), FACTORS, ARITY)),
        "incidence": rng.integers(0, FACTORS, (len(all_scopes), VARIABLES, FACTORS, 2)),
        "incidence_mask": np.zeros((len(all_scopes), VARIABLES, FACTORS)),
    }
    for b, scopes in enumerate(all_scopes):
        own = factor_tables(scopes, VARIABLES)
        for name, mask in (("members", "member_mask"), ("incidence", "incidence_mask")):
            real = np.nonzero(own[mask])
            tables[name][b][real], tables[mask][b][real] = own[name][real], 1
    tensors = {name: torch.from_numpy(table) for name, table in tables.items()}
    return Structure(tensors | {"edge_features": torch.where(tensors["member_mask"][..., None] > 0, t, torch.nan)})


@pytest.mark.parametrize("aggregate", ["max", "sum"])
@pytest.mark.parametrize("structures", [1, 3], ids=["one structure", "a structure each"])
@pytest.mark.parametrize("kinds", [*([kind] for kind in KINDS), KINDS], ids=[*(k.q for k in KINDS), "all types"])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_the_layer_equals_a_plain_loop_over_algorithm_1(seed, kinds, structures, aggregate):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def messages():
        return [Message(WIDTH, WIDTH, [6] * (1 + seed), WIDTH, kind) for kind in kinds]

    def draw_scopes():  # The last variable is in no factor.
        sizes = rng.integers(1, ARITY + 1, rng.integers(1, FACTORS + 1))
        return [rng.permutation(VARIABLES - 1)[:size].tolist() for size in sizes]

    def draw_t(kind):
        t = torch.randn(structures, FACTORS, ARITY, kind.features or kind.matrices).double()
        return (t == t.amax(-1, keepdim=True)).double() if kind.q == "type" else t

    to_factors = randomised(VariableToFactor(messages()), seed).double()
    to_variables = randomised(FactorToVariable(messages(), aggregate), seed + 9).double()
    scopes, t = [[draw_scopes() for _ in range(structures)] for _ in kinds], [draw_t(kind) for kind in kinds]
    g, f = torch.randn(len(kinds), 3, FACTORS, WIDTH).double(), torch.randn(3, VARIABLES, WIDTH).double()

    padded = [padded_structure(own, own_t, rng) for own, own_t in zip(scopes, t, strict=True)]
    new_g = to_factors(list(g), f, padded)
    new_f = to_variables(new_g, f, padded)
    for b in range(3):
        own = [[each[b % structures] for each in part] for part in (scopes, t)]
        want_g, want_f = algorithm_1(to_factors, to_variables, own[0], g[:, b], f[b], own[1])
        torch.testing.assert_close(new_f[b], want_f)
        assert not new_f[b, -1].any(), "an isolated variable has no message"
        for got, want in zip(new_g, want_g, strict=True):
            torch.testing.assert_close(got[b, : len(want)], torch.stack(want))


def test_the_seeded_code_is_regular():
    code = seeded_code()
    assert {len(set(check)) for check in code.checks} == {6}
    assert set(np.bincount(np.concatenate(code.checks))) == {3}


@pytest.mark.parametrize(("snr_db", "burst", "error_rate"), [(0, 0, 0.1587), (4, 5, 0.0747)])
def test_the_channels_hard_decisions_err_as_the_gaussian_tails_say(snr_db, burst, error_rate):
    sent, llr = transmit(seeded_code(), 5000, snr_db, burst, np.random.default_rng(0))
    assert not seeded_code().syndrome(sent).any()
    assert np.mean((llr > 0) != sent) == pytest.approx(error_rate, abs=0.0015)


def test_sum_product_gives_the_exact_posterior_of_one_check():
    llr = np.array([[0.4, -0.5, -0.9, -0.3]])
    words = np.array([w for w in itertools.product((0, 1), repeat=4) if sum(w) % 2 == 0])
    weight = np.exp(words @ llr[0])
    np.testing.assert_allclose(
        sum_product(Code(4, ((0, 1, 2, 3),)), llr)[0], np.log(weight @ words / (weight @ (1 - words)))
    )
