import pytest

from graphkiln.runtime.backends.native.cpu import library


@pytest.fixture(params=library.VARIANTS)
def kernels(request):
    if request.param not in library.usable_variants():
        pytest.skip(f"this CPU has no {request.param}")
    return library.open_library(library.usable_variants()[request.param])
