import itertools

import numpy as np
import pytest

from graphkiln.runtime.items.code import Code
from graphkiln.runtime.readers.alist import read_alist
from support import real_data


@pytest.mark.parametrize("seed", range(20))
def test_the_encoder_spans_exactly_the_codewords_even_with_dependent_rows(seed):
    rng = np.random.default_rng(seed)
    h = rng.integers(0, 2, (rng.integers(2, 8), 10))
    h = np.vstack([h, h[0] ^ h[1], h[0]])
    code = Code(10, tuple(tuple(np.flatnonzero(row).tolist()) for row in h if row.any()))
    words = np.array(list(itertools.product((0, 1), repeat=10)))
    messages = np.array(list(itertools.product((0, 1), repeat=len(code.message_bits))))

    encoded = code.encode(messages)
    assert sorted(encoded.tolist()) == words[~(words @ h.T % 2).any(axis=1)].tolist()
    np.testing.assert_array_equal(encoded[:, code.message_bits], messages)
    np.testing.assert_array_equal(code.syndrome(words), words @ h[h.any(axis=1)].T % 2)


@pytest.mark.parametrize(("name", "k"), [("96.3.963", 50), ("LDPC_N49_K24", 24), ("WIFI_540_648", 540)])
def test_real_codes_have_their_known_dimension(name, k):
    assert len(read_alist(real_data(f"ldpc/{name}.alist")).message_bits) == k
