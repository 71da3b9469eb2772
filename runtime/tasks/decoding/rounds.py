"""The decoder that contains sum-product as a step, from which its kernels and its ONNX graph are made.

It is one step, since how many rounds a word takes is known only as they run. `SumProductDecoder` is its original.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.tasks.decoding.code import Code
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.runtime.tasks.decoding.tanner import Tanner
from graphkiln.runtime.tasks.steps import Layer, Network, Step, Steps, require_known


@dataclass(frozen=True, eq=False)
class Decode(Step):
    """A word's posterior LLRs, which are `width` in number."""

    tanner: Tanner
    rounds: int
    read_bit: Layer
    read_word: tuple[Layer, Layer]
    mix: Layer
    gain: Layer
    correction: tuple[Layer, Layer]

    @property
    def padded_width(self) -> int:
        """Of the channel's network: a power of two."""
        return max(16, 1 << (len(self.mix.weight) - 1).bit_length())

    @property
    def units(self) -> int:
        """Of the correction."""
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


def sum_product_decoder(config: DecoderConfig, weights: Mapping[str, np.ndarray], code: Code) -> Network:
    require_known(config, ("rounds", "channel_width", "message_width"))
    steps, width, units = Steps(weights), config.channel_width, config.message_width

    def layer(name: str, inputs: int, outputs: int) -> Layer:
        if name != "channel.mix":  # The kernels take every other layer to have a bias.
            steps.weight(f"{name}.bias", outputs)
        return steps.layer(name, inputs, outputs, bulk=False)

    decode = Decode(
        code.bits,
        code.tanner,
        config.rounds,
        layer("channel.read_bit", 2, width),
        (layer("channel.read_word.0", width + 4, width), layer("channel.read_word.1", width, width)),
        layer("channel.mix", width, width),
        layer("channel.gain", width, 1),
        (layer("correction.0", 6, units), layer("correction.1", units, 2)),
    )
    return Network([decode], 1, lambda items: ())
