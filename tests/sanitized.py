"""The plugin of `make test-sanitized`: a run that used any other build of the extensions fails."""

from pathlib import Path

import pytest

BUILD = (Path(__file__).parent.parent / "build/sanitized/lib").resolve()


@pytest.fixture(scope="session", autouse=True)
def only_the_sanitized_build_is_loaded():
    built = set(BUILD.rglob("*.so"))
    for file in built:
        assert all(hook in file.read_bytes() for hook in (b"__asan_report", b"__ubsan_handle")), file
    yield
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    loaded = {file for file in mapped if file.name in {each.name for each in built}}
    assert loaded, "the tests loaded no extension"
    assert loaded <= built
