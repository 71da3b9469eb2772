"""Sizes past which input is refused before any large allocation. All lie well above real data."""

from graphkiln.runtime.errors import InputError

THREADS = 1024
NODES = 8192
# These two formats are so compact that a small file can fill the memory. The others spell out each edge.
GRAPH6_EDGES = 10_000_000
QC_ONES = 1_000_000
ATOMS = 2048  # Other than hydrogen. RDKit's search for rings takes memory by the square, and 20,000 crash it.
VARIABLES = 1_000_000
FACTORS = 4_000_000
CODE_BITS = 65_536
TABLE_ENTRIES = 50_000_000
LINE_CHARACTERS = 16_000_000
ONNX_BYTES = 2**31 - 1  # Protobuf's limit for one file.
UNPACKED_BYTES = 4_000_000_000


def check_limit(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{what} is {size:,}, over graphkiln's limit of {limit:,}")


def check_nodes(size: int, held: int) -> None:
    """Check a graph's size against graphkiln's limit, and then against `held`, the most that a bundle takes."""
    check_limit("the number of nodes", size, NODES)
    check_held(size, "nodes", held)


def check_held(size: int, axis: str, most: int, least: int = 0) -> None:
    if size < least:
        raise InputError(
            f"the item has {size} {axis}, and the bundle needs at least {least}; "
            "if the module can answer so small an item, export it again with one among the examples"
        )
    if size > most:
        raise InputError(
            f"the item has {size} {axis}, and the bundle holds at most {most}; "
            f"export it again with {'examples of several sizes' if least == most else 'a larger --max-nodes'}"
        )
