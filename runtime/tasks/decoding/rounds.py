"""The operator Decode on one code, from which its kernels and its ONNX graph are made."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from graphkiln.runtime.items.tanner import Tanner
from graphkiln.runtime.program.iterations import Decode
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.tasks.decoding.codec import SumProductCodec
from graphkiln.runtime.tasks.encoder import Encoder


class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Rounds:
    width: int  # The code's bits.
    tanner: Tanner
    rounds: int
    read_bit: Layer
    read_word: tuple[Layer, Layer]
    mix: Layer
    gain: Layer
    correction: tuple[Layer, Layer]

    @classmethod
    def of(cls, program: Program, codec: Encoder) -> Self | None:
        """The program's rounds, or None unless the program is just one Decode."""
        if not (isinstance(op := program.output, Decode) and isinstance(codec, SumProductCodec)):
            return None
        w = op.weights
        first, second, third, gain, *correction = (Layer(*w[k : k + 2]) for k in (0, 2, 4, 7, 9, 11))
        layers = first, (second, third), Layer(w[6], None), gain, (correction[0], correction[1])
        return cls(op.width, codec.code.tanner, op.rounds, *layers)

    @property
    def padded_width(self) -> int:
        """The channel network's width, padded to a power of two."""
        return max(16, 1 << (len(self.mix.weight) - 1).bit_length())

    @property
    def units(self) -> int:
        """The hidden units of the network that corrects messages."""
        return len(self.correction[0].weight)

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """The channel's weights: each layer as (inputs, outputs) and then its bias, padded with zeros. And the
        correction's: each unit's six weights, its bias and its two outgoing weights; then the two last biases."""
        width, spare = len(self.mix.weight), self.padded_width - len(self.mix.weight)

        def rows(layer: Layer, wide_inputs: bool = True) -> np.ndarray:
            matrix = layer.weight.T if layer.bias is None else np.vstack([layer.weight.T, layer.bias])
            return np.insert(matrix, [width] * spare, 0, axis=0) if spare and wide_inputs else matrix

        wide = np.vstack([rows(self.read_bit, False), *map(rows, (*self.read_word, self.mix))])
        channel = np.append(np.pad(wide, ((0, 0), (0, spare))), rows(self.gain))
        first, second = (rows(layer, False) for layer in self.correction)
        return channel.astype(np.float32), np.append(np.hstack([first.T, second[:-1]]), second[-1]).astype(np.float32)

    def operations(self, words: int, messages: int) -> int:
        """The multiplications and additions in the layers, for so many words and so many messages in all."""
        each_bit = self.read_bit.weight.size + self.mix.weight.size + self.gain.weight.size
        each_word = self.width * each_bit + sum(layer.weight.size for layer in self.read_word)
        return 2 * (words * each_word + messages * sum(layer.weight.size for layer in self.correction))
