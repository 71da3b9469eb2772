"""Linear layers on the tensor cores. LAYER is a layers.Layer, TILE a tiles.LinearTile, and the rest are reads.Read."""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.kernels.chain import HEADER, take_turn
from graphkiln.runtime.backends.native.cuda.kernels.functions import larger
from graphkiln.runtime.backends.native.cuda.kernels.values import filled, value

MEAN_CUT = tl.constexpr(4.3e-8)  # Half a unit in the last place, as a share of an average float32.


@triton.jit
def _tile_of(
    at: tl.tuple, row: tl.tensor, c: tl.tensor, X: tl.constexpr, WIDTH: tl.constexpr, LAYER: tl.constexpr
) -> tl.tensor:
    """A tile of X, with zeros past its width."""
    row, c = row[:, None], c[None, :]
    real = row < tl.load(at[0] + HEADER + LAYER.slot)
    return tl.where(c < WIDTH, value(at, None, row, c, real, X) + filled(row, c, real, -0.0), 0.0)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, COLUMNS), -0.0, tl.float32)  # Adding a negative zero compiles to nothing.


@triton.jit
def _halves(x: tl.tensor, weights: tl.tensor, real: tl.tensor, INPUTS: tl.constexpr) -> tl.tuple:
    """An fp32 number is the sum of two TF32 ones, and three of the four products keep its precision.

    The host has split the weights: each output's lower halves follow its INPUTS upper ones.
    """
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)  # The nearest.
    return high, x - high, tl.load(weights, real, 0.0), tl.load(weights + INPUTS, real, 0.0)


@triton.jit
def _short_product(y: tl.tensor, x: tl.tensor, weights: tl.tensor, real: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """y plus x times a tile of weights, in fp32."""
    high, low, upper, lower = _halves(x, weights, real, INPUTS)
    y = tl.dot(high, lower, tl.dot(low, upper, y, input_precision="tf32"), input_precision="tf32")
    return tl.dot(high, upper, y, input_precision="tf32")


@triton.jit
def _product_step(
    sums: tl.tuple, x: tl.tensor, weights: tl.tensor, real: tl.tensor, INPUTS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """Adds x times a tile of weights to the total of three sums.

    Tensor cores round a sum towards zero, which would add up over a long one. So in fp32 they carry only the two small
    products from step to step. On sm 90 each has a sum of its own, so that all three run behind a single wait.
    """
    large, of_x, of_weights = sums
    if weights.dtype.element_ty == tl.float32:
        high, low, upper, lower = _halves(x.to(tl.float32), weights, real, INPUTS)
        of_x = tl.dot(low, upper, of_x, input_precision="tf32")
        if ARCH == 90:
            of_weights = tl.dot(high, lower, of_weights, input_precision="tf32")
        else:
            of_x = tl.dot(high, lower, of_x, input_precision="tf32")
        large = tl.fma(tl.dot(high, upper, input_precision="tf32"), 1.0, large)  # Triton would fold a plain sum.
    else:
        large = tl.dot(x.to(weights.dtype.element_ty), tl.load(weights, real, 0.0), large)
    return large, of_x, of_weights


@triton.jit
def _of_outputs(weights: tl.tensor, column: tl.tensor, k: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """Pointers (k, column)."""
    return weights + column[None, :] * (2 * INPUTS if weights.dtype.element_ty == tl.float32 else INPUTS) + k[:, None]


@triton.jit
def _place(
    across: tl.tensor, down: tl.tensor, group: tl.tensor, bias: tl.tensor, LAYER: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, its columns, which of those exist, and their bias."""
    column = across * TILE.columns + tl.arange(0, TILE.columns)
    real = (column < LAYER.width)[None, :]
    column += group * LAYER.width
    return down * TILE.rows + tl.arange(0, TILE.rows), column, real, tl.load(bias + column[None, :], real, 0.0)


@triton.jit
def _store(
    out: tl.tensor, sums: tl.tuple, bias: tl.tensor, row: tl.tensor, column: tl.tensor, real: tl.tensor,
    LAYER: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Within a step, the tensor cores cut their sum short after every 8 inputs. What that loses on average is put back.

    It is small, but always of one sign. So it grows through each product and each pool, where other rounding cancels.
    """
    LOST: tl.constexpr = MEAN_CUT * (TILE.depth // 8 + 1) / 2 if ARCH else 0.0  # The interpreter cuts nothing.
    y = sums[0] + (sums[1] + sums[2] + sums[0] * LOST + bias)
    y = larger(y, 0.0) if LAYER.relu else y
    tl.store(out + row[:, None] * LAYER.out_stride + column[None, :], y.to(out.dtype.element_ty), real)


@triton.jit
def linear_tile(
    at: tl.tuple, x: tl.tensor, weights: tl.tensor, input_weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    across: tl.tensor, down: tl.tensor, group: tl.tensor,
    LAYER: tl.constexpr, INPUT: tl.constexpr, ADDEND: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A layer on x, on the network's input, or on both. The input is ready before the kernel's turn has come."""
    row, column, real, shift = _place(across, down, group, bias, LAYER, TILE)
    zeros = _zeros(TILE.rows, TILE.columns)
    y = zeros
    if INPUT is not None:
        CHANNELS: tl.constexpr = (LAYER.input_channels + 15) // 16 * 16
        for start in tl.range(0, CHANNELS, 16, num_stages=1):
            c = start + tl.arange(0, 16)
            own = _of_outputs(input_weights, column, c, CHANNELS)
            y = _short_product(y, _tile_of(at, row, c, INPUT, LAYER.input_channels, LAYER), own, real, CHANNELS)
    sums = y, zeros, zeros
    take_turn(ARCH)
    if LAYER.inputs:
        x += row[:, None] * LAYER.x_stride + group * LAYER.inputs
        for start in range(0, LAYER.inputs, TILE.depth):
            k = start + tl.arange(0, TILE.depth)
            inside, own = k < LAYER.inputs, _of_outputs(weights, column, k, LAYER.inputs)
            sums = _product_step(
                sums, tl.load(x + k[None, :], inside[None, :], 0.0), own, inside[:, None] & real, LAYER.inputs, ARCH
            )
    if ADDEND is not None:
        shift += _tile_of(at, row, column, ADDEND, LAYER.addend_channels, LAYER)
    _store(out, sums, shift, row, column, real, LAYER, TILE, ARCH)


@triton.jit
def linear(
    packed: tl.tensor, x: tl.tensor, weights: tl.tensor, input_weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    sources: tl.tuple,
    LAYER: tl.constexpr, INPUT: tl.constexpr, ADDEND: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Layers side by side, one for each step along the grid's third axis.

    The first tiles run even if there are no rows, since a later kernel waits for earlier ones only through this one.
    """
    across, down, group, at = tl.program_id(0), tl.program_id(1), tl.program_id(2), (packed, sources)
    if down * TILE.rows < tl.maximum(tl.load(packed + HEADER + LAYER.slot), 1):
        linear_tile(at, x, weights, input_weights, bias, out, across, down, group, LAYER, INPUT, ADDEND, TILE, ARCH)


@triton.jit
def _interleaved(k: tl.tensor) -> tl.tensor:
    """0, 4, 1, 5, 2, 6, 3, 7, 8, 12 and so on."""
    return k // 8 * 8 + k % 8 // 2 + k % 2 * 4


@triton.jit
def first_layers(
    packed: tl.tensor, input_bias: tl.tensor, weights: tl.tensor, input_weights: tl.tensor, bias: tl.tensor,
    out: tl.tensor, sources: tl.tuple, LAYER: tl.constexpr, INPUT: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Two layers on the input, with a ReLU between. The first is so narrow that each tile of the second repeats it."""
    TF32: tl.constexpr = weights.dtype.element_ty == tl.float32
    CHANNELS: tl.constexpr = (LAYER.input_channels + 15) // 16 * 16
    down, group = tl.program_id(1), tl.program_id(2)
    take_turn(ARCH)
    if down * TILE.rows < tl.load(packed + HEADER + LAYER.slot):
        row, column, real, shift = _place(tl.program_id(0), down, group, bias, LAYER, TILE)
        c, zeros = tl.arange(0, CHANNELS), _zeros(TILE.rows, TILE.columns)
        x, sums = _tile_of((packed, sources), row, c, INPUT, LAYER.input_channels, LAYER), (zeros, zeros, zeros)
        for start in range(0, LAYER.inputs, TILE.depth):
            k = start + tl.arange(0, TILE.depth)
            inside, first = k < LAYER.inputs, group * LAYER.inputs
            own = _of_outputs(input_weights, first + (_interleaved(k) if TF32 else k), c, CHANNELS)
            hidden = _short_product(_zeros(TILE.rows, TILE.depth), x, own, inside[None, :], CHANNELS)
            if TF32:  # Each thread then holds the very units that the tensor cores want from it next.
                hidden = tl.reshape(hidden, (TILE.rows, TILE.depth // 8, 4, 2))
                hidden = tl.reshape(tl.permute(hidden, (0, 1, 3, 2)), (TILE.rows, TILE.depth))
            hidden = larger(hidden + tl.load(input_bias + first + k, inside, 0.0)[None, :], 0.0)
            own = _of_outputs(weights, column, k, LAYER.inputs)
            sums = _product_step(sums, hidden, own, inside[:, None] & real, LAYER.inputs, ARCH)
        _store(out, sums, shift, row, column, real, LAYER, TILE, ARCH)
