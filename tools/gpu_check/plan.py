"""What is checked, and in which order. A run that leaves out a "promised" check is incomplete."""

from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.backends import BACKENDS

OURS, RIVAL = "native-cuda", "torch.compile"
PRECISIONS = "fp32", "bf16"
NETWORKS = "ppgn", "qm9", "normalise", "fgnn", "decoder"
SANITIZERS = "memcheck", "racecheck"
_PPGNS = "ppgn", "qm9", "normalise"
_FOR_ANY_BACKEND = "ppgn", "fgnn"


@dataclass(frozen=True)
class Options:
    out: Path = Path("gpu-report.json")
    artifacts: Path = Path("artifacts")  # Seeded networks stand in for checkpoints that are not there.
    backends: tuple[str, ...] = ()  # If any are named, only they run, and their checks are promised.
    networks: tuple[str, ...] = NETWORKS
    tune: bool = False
    sanitize: bool = False
    minutes: float | None = None


@dataclass(frozen=True)
class Setting:
    """The folders and the mode that all stages share."""

    folder: Path
    artifacts: Path
    rehearsal: bool  # On the stand-in driver: small networks, few calls, and PyTorch on the CPU.

    @property
    def timing_seconds(self) -> float:
        return 0.0 if self.rehearsal else 0.5

    def bundle(self, network: str) -> Path:
        return self.folder / f"{network}.kiln"

    def many_items(self, network: str) -> Path:
        """The file of a pickled list of items for timing throughput. Without it, the golden cases are used."""
        return self.folder / f"{network}.pickle"

    def engines(self, check: "Check") -> Path:
        """The folder for a check's engines. The builder's caches go in its parent."""
        step = "check" if check.step in SANITIZERS else check.step
        return self.folder / f"{check.network}-{check.backend}-{check.precision}-{step}" / "engines"


@dataclass(frozen=True)
class Check:
    network: str
    backend: str
    precision: str
    step: str = "check"  # Or "serve", "tune", or one of SANITIZERS.
    promised: bool = True  # Whether the run is incomplete without this check.

    def __str__(self) -> str:
        return ", ".join([self.network, self.backend, self.precision, self.step]).removesuffix(", check")


def rounds(options: Options, rehearsal: bool) -> list[list[Check]]:
    """The checks in groups, the most valuable first. A group is built in parallel before any of it is timed."""
    inductor = "inductor-cpu" if rehearsal else "inductor-cuda"
    named = [inductor if name == "inductor-cuda" else name for name in options.backends]

    def each(networks: tuple[str, ...], backend: str, step: str = "check", *, promised: bool = True) -> list[Check]:
        chosen = [name for name in networks if name in options.networks and (backend in named or not named)]
        precisions = PRECISIONS[:1] if backend.startswith("onnxruntime") or step == "serve" else PRECISIONS
        return [Check(name, backend, precision, step, promised) for name in chosen for precision in precisions]

    native = "ppgn", "qm9", "decoder", "normalise", "fgnn"
    promised = [
        each(native, OURS) + each(("ppgn",), OURS, "serve"),
        each(NETWORKS, RIVAL),
        each(_PPGNS, OURS, "tune")[: 1 if rehearsal else None] if options.tune else [],  # Simulating it takes minutes.
        [check for tool in SANITIZERS for check in each(native, OURS, tool)] if options.sanitize else [],
    ]
    others = named or [name for name, entry in BACKENDS.items() if entry.gpu]
    extra = [
        check
        for name in dict.fromkeys(others)
        if name not in (OURS, RIVAL)
        for check in each(_FOR_ANY_BACKEND, name, promised=bool(named))
    ]
    return [checks for checks in (*promised, extra) if checks]
