"""Linear layers on the tensor cores. LAYER is a ppgn.Layer, INPUT a ppgn.Input, and TILE a tiles.LinearTile."""

import triton
import triton.language as tl

from graphkiln.runtime.backends.native.cuda.kernels.chain import HEADER, PAIRS, take_turn


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _input(packed: tl.tensor, row: tl.tensor, c: tl.tensor, INPUT: tl.constexpr) -> tl.tensor:
    """Some rows and columns of the step Pairs. It is so narrow that whoever reads it makes it."""
    reals, rows, c = packed.to(tl.pointer_type(tl.float32)), tl.load(packed + PAIRS), c[None, :]
    own = tl.load(packed + HEADER + row, row < rows, 0)
    x = tl.load(reals + own[:, None] + c, (row < rows)[:, None] & (c < INPUT.channels), 0.0)
    if INPUT.distances:
        distance = tl.load(reals + HEADER + rows + row, row < rows, 0.0)
        away = ((tl.log(distance + 1e-3) - INPUT.low) * INPUT.density)[:, None] - (c - INPUT.channels - 1)
        radial = (c > INPUT.channels) & (c <= INPUT.channels + INPUT.radial)
        x = tl.where(radial, tl.exp(-tl.minimum(away * away, 30.0)), x)
        x = tl.where(c == INPUT.channels, distance[:, None], x)
    return x


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, COLUMNS), -0.0, tl.float32)  # Adding a negative zero compiles to nothing.


@triton.jit
def _halves(x: tl.tensor, weights: tl.tensor, real: tl.tensor, INPUTS: tl.constexpr) -> tl.tuple:
    """An fp32 number is the sum of two TF32 ones, and three of the four products keep its precision.

    The host has split the weights: each output's lower halves follow its INPUTS upper ones.
    """
    high = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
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
        high, low, upper, lower = _halves(x, weights, real, INPUTS)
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
    LAYER: tl.constexpr,
) -> None:  # fmt: skip
    y = sums[0] + (sums[1] + sums[2]) + bias
    y = relu(y) if LAYER.relu else y
    tl.store(out + row[:, None] * LAYER.out_stride + column[None, :], y.to(out.dtype.element_ty), real)


@triton.jit
def linear_tile(
    packed: tl.tensor, x: tl.tensor, weights: tl.tensor, input_weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    across: tl.tensor, down: tl.tensor, group: tl.tensor,
    LAYER: tl.constexpr, INPUT: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A layer on x, on the network's input, or on both. The input is ready before the kernel's turn has come."""
    row, column, real, shift = _place(across, down, group, bias, LAYER, TILE)
    zeros = _zeros(TILE.rows, TILE.columns)
    y = zeros
    if INPUT is not None:
        for start in tl.range(0, INPUT.width, 16, num_stages=1):
            c = start + tl.arange(0, 16)
            own = _of_outputs(input_weights, column, c, INPUT.width)
            y = _short_product(y, _input(packed, row, c, INPUT), own, real, INPUT.width)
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
    _store(out, sums, shift, row, column, real, LAYER)


@triton.jit
def linear(
    packed: tl.tensor, x: tl.tensor, weights: tl.tensor, input_weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    LAYER: tl.constexpr, INPUT: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Layers side by side, one for each step along the grid's third axis."""
    across, down, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if down * TILE.rows < tl.load(packed + PAIRS):
        linear_tile(packed, x, weights, input_weights, bias, out, across, down, group, LAYER, INPUT, TILE, ARCH)


@triton.jit
def _interleaved(k: tl.tensor) -> tl.tensor:
    """0, 4, 1, 5, 2, 6, 3, 7, 8, 12 and so on."""
    return k // 8 * 8 + k % 8 // 2 + k % 2 * 4


@triton.jit
def first_layers(
    packed: tl.tensor, input_weights: tl.tensor, input_bias: tl.tensor, weights: tl.tensor, bias: tl.tensor,
    out: tl.tensor, LAYER: tl.constexpr, INPUT: tl.constexpr, TILE: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """The first two layers of the first m1 and m2. The first is so narrow that each tile of the second repeats it."""
    TF32: tl.constexpr = weights.dtype.element_ty == tl.float32
    down, group = tl.program_id(1), tl.program_id(2)
    take_turn(ARCH)
    if down * TILE.rows < tl.load(packed + PAIRS):
        row, column, real, shift = _place(tl.program_id(0), down, group, bias, LAYER, TILE)
        c, zeros = tl.arange(0, INPUT.width), _zeros(TILE.rows, TILE.columns)
        x, sums = _input(packed, row, c, INPUT), (zeros, zeros, zeros)
        for start in range(0, LAYER.inputs, TILE.depth):
            k = start + tl.arange(0, TILE.depth)
            inside, first = k < LAYER.inputs, group * LAYER.inputs
            own = _of_outputs(input_weights, first + (_interleaved(k) if TF32 else k), c, INPUT.width)
            hidden = _short_product(_zeros(TILE.rows, TILE.depth), x, own, inside[None, :], INPUT.width)
            if TF32:  # Each thread then holds the very units that the tensor cores want from it next.
                hidden = tl.reshape(hidden, (TILE.rows, TILE.depth // 8, 4, 2))
                hidden = tl.reshape(tl.permute(hidden, (0, 1, 3, 2)), (TILE.rows, TILE.depth))
            hidden = relu(hidden + tl.load(input_bias + first + k, inside, 0.0)[None, :])
            own = _of_outputs(weights, column, k, LAYER.inputs)
            sums = _product_step(sums, hidden, own, inside[:, None] & real, LAYER.inputs, ARCH)
        _store(out, sums, shift, row, column, real, LAYER)
