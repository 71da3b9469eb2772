"""`make gpu-check`: makes a plain copy of the checkout ready with no network, and then starts the check.

It needs only the standard library. What it could not do goes into the report, and the check runs even so.
"""

import json
import os
import sys
from pathlib import Path

from graphkiln.tools.gpu_check import extensions, wheels

_SITE = Path("build/gpu-check")

if __name__ == "__main__":
    if unpacked := wheels.unpack_missing(_SITE):
        print(f"unpacked into {_SITE}: {', '.join(unpacked)}", file=sys.stderr)
    sys.path.append(site := str(_SITE.resolve()))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), site])
    )
    failures = {}
    if not wheels.missing():  # Otherwise the check says what is, and nothing can run.
        print("compiling the C++ extensions", file=sys.stderr, flush=True)
        failures = extensions.compile_all(len(os.sched_getaffinity(0)))
    os.execv(
        sys.executable, [sys.executable, "-m", str(__package__), f"--failures={json.dumps(failures)}", *sys.argv[1:]]
    )
