"""Parity, repeated and interleaved calls, and speed, on every backend that is present, in under 8 minutes."""

import argparse
import sys
from pathlib import Path

from graphkiln.runtime.backends import BACKENDS
from graphkiln.tools.gpu_check.run import REPORT, check_gpu

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=REPORT)
    parser.add_argument("--decoder", type=Path, default=Path("artifacts/ldpc"), help="a decoder's checkpoint")
    parser.add_argument("--backend", action="append", choices=list(BACKENDS), help="only these; repeatable")
    arguments = parser.parse_args()
    sys.exit(check_gpu(arguments.out, arguments.decoder, arguments.backend or ())[0])
