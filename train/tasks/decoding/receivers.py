"""Simulates more channels than the paper's, and what receivers do to LLRs, so that the decoder learns them all.

The channels give LLRs (words, bits) for the all-zero word. That stands for any word, since the decoder is symmetric.
"""

import numpy as np

from graphkiln.runtime.items.llr_scale import SATURATED


def bursty(
    gain: np.ndarray, burst: np.ndarray, probability: np.ndarray | float, bits: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The paper's channel: the receiver's LLRs, and those of one who knows where the bursts fell."""
    shape = len(gain), bits
    variance = 1 + (rng.random(shape, np.float32) < probability) * (gain * burst) ** 2
    llr = 2 * gain * (np.sqrt(variance) * rng.standard_normal(shape, np.float32) - gain)
    return llr, llr / variance


def varied(gain: np.ndarray, bits: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One of the channels at about the capacity of BPSK at `gain` (words, 1): the LLRs, and the true ones."""
    kind, shape = rng.integers(5), (len(gain), bits)
    if kind == 0:
        return bursty(gain, rng.uniform(0, 7, gain.shape), rng.uniform(0, 0.15, gain.shape), bits, rng)
    if kind == 1:  # Rician fading, down to Rayleigh's, that the receiver knows.
        scattered = rng.uniform(0, 2, gain.shape).clip(max=1)
        x, y = rng.standard_normal((2, *shape)) * np.sqrt(scattered / 2)
        gain = gain * (1 + 0.3 * scattered * gain) * np.hypot(np.sqrt(1 - scattered) + x, y)
    llr = _qam(gain, bits, rng) if kind == 2 else 2 * gain * (rng.standard_normal(shape) - gain)
    return llr, llr


def _qam(gain: np.ndarray, bits: int, rng: np.random.Generator) -> np.ndarray:
    """One axis of Gray-coded 16-, 64- or 256-QAM, whose bits differ in reliability."""
    depth = int(rng.integers(2, 5))
    levels = np.arange(2**depth)
    labels = ((levels ^ levels >> 1)[:, None] >> np.arange(depth) & 1).astype(float)
    points = (levels - levels.mean()) / levels.std() * np.sqrt(1.2 * ((1 + np.minimum(gain, 2) ** 2) ** depth - 1))
    sent = rng.integers(len(levels), size=(len(gain), -(-bits // depth)))
    received = np.take_along_axis(points, sent, axis=1) + rng.standard_normal(sent.shape)
    likelihood = np.exp(-np.minimum((received[..., None] - points[:, None]) ** 2 / 2, 100))
    llr = np.log(likelihood @ labels / (likelihood @ (1 - labels))) * (1 - 2 * labels[sent])
    return np.asarray(llr.reshape(len(gain), -1)[:, :bits])


def in_levels(llr: np.ndarray, true: np.ndarray, levels: int, rng: np.random.Generator) -> np.ndarray:
    """As flash memory is read: with a few magnitudes, each the true LLR of its range. One level is a hard decision."""
    step = np.abs(llr).mean(1, keepdims=True) * rng.uniform(0.4, 1.6, (len(llr), 1)) / levels
    level = np.minimum(np.abs(llr) / step, levels - 1).astype(int) + levels * np.arange(len(llr))[:, None]
    wrong = np.bincount(level.ravel(), 1 / (1 + np.exp(np.abs(true).clip(max=30).ravel())))
    return np.asarray(np.sign(llr) * np.log(np.bincount(level.ravel())[level] / wrong[level] - 1))


def delivered(llr: np.ndarray, true: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Distort some words as receivers do: a few levels, a wrong scale, fixed point, or hard decisions.

    Some words are also shortened or punctured.
    """

    def some(share: float) -> np.ndarray:
        return rng.random((len(llr), 1)) < share

    def between(low: float, high: float) -> np.ndarray:
        return np.exp(rng.uniform(np.log(low), np.log(high), (len(llr), 1)))

    if coarse := rng.random() < 0.12:
        llr = in_levels(llr, true, int(rng.integers(1, 5)), rng)
    fixed, limit = some(0.55 * (not coarse)), rng.choice([127, 127, 127, 127, 63, 31, 15, 7], (len(llr), 1))
    scale = limit / np.abs(llr).mean(1, keepdims=True) / between(1.2, np.minimum(limit / 2, 40))
    llr = np.where(fixed, (llr * scale).round().clip(-limit, limit) / np.where(some(0.15), scale, 1), llr)
    llr = np.where(~fixed & some(0.05), llr * between(0.15, 10), llr)
    llr = np.where(some(0.03), np.sign(true) * np.where(some(0.5), 1, between(0.5, 300)), llr)
    place = rng.random(llr.shape, np.float32)
    shortened, punctured = some(0.4) & (place < between(0.02, 0.5)), some(0.2) & (1 - place < between(0.01, 0.2))
    known = np.where(
        fixed, limit, np.where(some(0.6), SATURATED, np.maximum(between(20, 127), np.abs(llr).max(1)[:, None]))
    )
    return np.where(shortened, -known, llr * ~punctured), np.where(shortened, -SATURATED, true * ~punctured)
