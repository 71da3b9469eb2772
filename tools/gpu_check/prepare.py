"""`make gpu-check`: makes a plain copy of the checkout ready with no network, and then starts the check.

It starts with the standard library alone. An extension that does not compile is a failure in the report.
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
    os.environ["PYTHONPATH"] = f"{os.environ['PYTHONPATH']}{os.pathsep}{site}"
    if problem := wheels.missing():
        print(f"the check cannot run: {problem}", file=sys.stderr)
        sys.exit(3)
    from graphkiln.tools.gpu_check.__main__ import parse

    parse(sys.argv[1:])  # A wrong option is refused before the work.
    print("compiling the C++ extensions", file=sys.stderr, flush=True)
    failures = json.dumps(extensions.compile_all(len(os.sched_getaffinity(0))))
    os.execv(sys.executable, [sys.executable, "-m", str(__package__), f"--failures={failures}", *sys.argv[1:]])
