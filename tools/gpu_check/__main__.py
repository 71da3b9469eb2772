"""Check graphkiln's answers on this GPU, and time them beside torch.compile."""

import argparse
import json
import sys
from pathlib import Path

from graphkiln.runtime.backends import BACKENDS
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.atomic import check_target
from graphkiln.tools.gpu_check.plan import NETWORKS, OURS, RIVAL, Options, rounds
from graphkiln.tools.gpu_check.run import check_gpu

_DETAILS = """\
networks:
  ppgn       the paper's PPGN, with 3 blocks of 400 and random weights
  normalise  the same, with the setting `normalise`
  qm9        artifacts/qm9, a PPGN that reads distances
  decoder    artifacts/ldpc, on a code of 96 bits
  fgnn       an FGNN decoder of 4 rounds, briefly trained
Outside a checkout, networks with random weights replace the two in artifacts/.

Each network runs in fp32 and bf16, on native-cuda and under torch.compile.
These are the promised checks. native-cuda must answer as PyTorch does, and
give the same answers in repeated calls and from several threads. The other GPU
backends then run ppgn and fgnn, if they are installed and time is left.

exit status, and the report's status:
  0  passed              every promised check ran and passed
  0  emulated            the same, on the stand-in driver that simulates a GPU
  1  failed              any check failed, crashed or hung, or the C++ did not
                         compile
  3  incomplete          a promised check was left out; the report says why
  3  no GPU backend ran  nothing was checked on a GPU
A run that is killed leaves the status unfinished. make exits 2 for 1 and 3.

To rehearse without a GPU, run `make stand-in`, and then
`LD_LIBRARY_PATH=build/stand-in make gpu-check`.
"""


def parse(words: list[str]) -> tuple[Options, dict[str, str] | None]:
    parser = argparse.ArgumentParser(
        prog="gpu-check", description=__doc__, epilog=_DETAILS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Options.out, help="write the report here; by default %(default)s")
    parser.add_argument(
        "--backend",
        action="append",
        choices=[*BACKENDS, RIVAL],
        help="check only this backend, and count it as promised; repeat the flag for more",
    )
    parser.add_argument(
        "--network", action="append", choices=NETWORKS, help="check only this network; repeat the flag for more"
    )
    parser.add_argument(
        "--tune", action="store_true", help="also time native-cuda's tile sizes on the PPGNs, and check the fastest"
    )
    parser.add_argument(
        "--sanitize", action="store_true", help="also run native-cuda under compute-sanitizer's memcheck and racecheck"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help="the time limit; the default suits 16 cores, and is 7.5, plus 7.5 for each of --tune and --sanitize",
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
