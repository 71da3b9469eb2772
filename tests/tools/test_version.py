import tomllib

from support import ROOT


def test_version_prints_the_version_of_the_package(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = cli("--version")
    assert (result.status, result.out) == (0, f"graphkiln {version}\n")
