"""Parity, repeated and interleaved calls, and speed beside torch.compile, in under 8 minutes."""

import argparse
import json
import sys
from pathlib import Path

from graphkiln.runtime.backends import BACKENDS
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.atomic import check_target
from graphkiln.tools.gpu_check.plan import NETWORKS, OURS, RIVAL, Options, rounds
from graphkiln.tools.gpu_check.run import check_gpu


def parse(words: list[str]) -> tuple[Options, dict[str, str] | None]:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Options.out)
    parser.add_argument("--backend", action="append", choices=[*BACKENDS, RIVAL], help="only these; repeatable")
    parser.add_argument("--network", action="append", choices=NETWORKS, help="only these; repeatable")
    parser.add_argument("--tune", action="store_true", help="time native-cuda's tiles, and check the best")
    parser.add_argument("--sanitize", action="store_true", help="run native-cuda under compute-sanitizer")
    parser.add_argument(
        "--minutes", type=float, help="the time limit; by default 7.5, and as much again for each of those flags"
    )
    parser.add_argument("--failures", type=json.loads, help=argparse.SUPPRESS)  # From prepare.py.
    given = parser.parse_args(words)
    chosen = tuple(given.backend or ()), tuple(given.network or NETWORKS)
    options = Options(given.out, Options.artifacts, *chosen, given.tune, given.sanitize, given.minutes)
    checks = [check for each in rounds(options, False) for check in each]
    planned = {part for check in checks for part in (check.network, check.backend, check.step)}
    for name in (*(given.backend or ()), *(given.network or ())):
        if name not in planned:
            parser.error(f"nothing would check {name}: our backends other than {OURS} run only ppgn and fgnn")
    if given.tune and "tune" not in planned:
        parser.error(f"--tune needs {OURS} and one of the PPGNs")
    if given.sanitize and "memcheck" not in planned:
        parser.error(f"--sanitize needs {OURS}")
    if given.minutes is not None and not given.minutes > 0:
        parser.error(f"--minutes is {given.minutes}, but must be positive")
    try:
        check_target(options.out, force=True, folder=False)
    except InputError as error:
        parser.error(str(error))
    return options, given.failures


def main(words: list[str]) -> int:
    return check_gpu(*parse(words))[0]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
