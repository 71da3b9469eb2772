"""What each kernel of a graph's chain does first: it reads the input's header, and waits for its turn."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphkiln.runtime.backends.native.cuda import packing

BAND, RECORD, HEADER = tl.constexpr(packing.BAND), tl.constexpr(packing.RECORD), tl.constexpr(packing.HEADER)
GRAPHS, PAIRS, BANDS, BANDS_AT, GRAPHS_AT, COUNTERS = map(tl.constexpr, range(packing.FIELDS + 1))


@triton.jit
def take_turn(ARCH: tl.constexpr) -> None:
    """From sm 90 on, a kernel starts while the one before it runs, and waits here for that one's results."""
    if ARCH >= 90:
        gdc_wait()
        gdc_launch_dependents()
