"""A decoder's error rates, with 95% confidence intervals."""

import numpy as np

_Z = 1.96


def error_rates(wrong: np.ndarray) -> dict[str, float]:
    """From (words, bits) of booleans. Frames get Wilson's interval.

    A word's bit errors come in bursts, so the bits' interval treats each word as one sample. It is widened to
    the frames' interval times the errors in a wrong frame, which also bounds it when no error was seen.
    """
    n, shares = len(wrong), wrong.mean(axis=1)
    bits, frames = shares.mean(), (shares > 0).mean()
    centre, reach = frames + _Z**2 / (2 * n), _Z * np.sqrt(frames * (1 - frames) / n + (_Z / (2 * n)) ** 2)
    low, high = np.clip(np.array([centre - reach, centre + reach]) / (1 + _Z**2 / n), 0, 1)
    error, per_frame = _Z * shares.std() / np.sqrt(n), bits / frames if frames else 1.0
    rates = {
        "bit_error_rate": bits,
        "bit_low": max(0, min(bits - error, low * per_frame)),
        "bit_high": max(bits + error, high * per_frame),
        "frame_error_rate": frames,
        "frame_low": low if frames else 0,
        "frame_high": high,
    }
    return {name: float(value) for name, value in rates.items()}
