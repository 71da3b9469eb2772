"""native-cuda's call in C++, on the stand-in driver. A Python function takes the kernels' place."""

import ctypes
import signal
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from graphkiln.runtime import Word
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.cuda.presence import driver_library
from graphkiln.runtime.backends.native.cuda.backend import CALL
from graphkiln.runtime.backends.native.cuda.device import Worker
from graphkiln.runtime.backends.native.cuda.packing import MOST_ITEMS, Packing
from graphkiln.runtime.program.document import dump_document
from graphkiln.runtime.tasks.tensors import dims_of
from support import random_regression

pytestmark = pytest.mark.kernels


@pytest.fixture
def workers(gpu):
    """Makes two, whose one launch is `kernel(worker)`."""

    def make(kernel, words=9999, outputs=2):
        def one():
            plan, own = SimpleNamespace(scratch=0, launches=[None]), SimpleNamespace(driver=driver, weights=0)
            own.program = SimpleNamespace(plan=lambda capacity: plan)
            own.launch = lambda launch, spaces, stream, follows: gpu.submit(stream, lambda: kernel(worker))
            stack.callback((worker := Worker(own, words, MOST_ITEMS * outputs)).close)
            return worker

        return one(), one()

    with ExitStack() as stack:
        (driver := Driver()).retain()
        stack.callback(driver.release)
        yield make
    assert not gpu.leaks()


@pytest.mark.parametrize("seed", range(40))
def test_it_packs_the_same_bits_as_numpy_and_scales_as_the_codec(workers, seed):
    codec, graphs, host = random_regression(seed)
    items = [(each, dims_of(codec.program_inputs, each)) for each in map(codec.encode, graphs)]
    packing = Packing([(), ("nodes",)], {}, ("nodes", "nodes"))
    for name, spec in codec.program_inputs.items():
        packing.input(name, spec.type)
    room, most_rows = (1024, 256) if seed % 2 else (4096, 300)  # Either ends a batch.
    seen, raw, done = [], np.random.default_rng(seed).normal(size=(12, 2)).astype(np.float32), 0

    def kernel(worker):
        first, count = sum(each[0] for each in seen), worker.packed[0]
        worker.output[: 2 * count] = raw[first : first + count].ravel()
        seen.append(worker.packed.copy())

    answers = np.empty((12, 2))
    compiled = CALL.make_packing(dump_document(packing.described(*host.order, most_rows)))
    assert CALL.answer_graphs(host.encoder, compiled, graphs, answers, *workers(kernel, room)) > 0
    for ours in seen:
        count, _, words = packing.pack(items[done:], most_rows, theirs := np.zeros(room, np.int32))
        np.testing.assert_array_equal(ours[:words], theirs[:words])
        done += count
    assert (done, 1 < len(seen) < 12) == (12, True)
    expected = [codec.finish(graph, {}, row) for graph, row in zip(graphs, raw, strict=True)]
    np.testing.assert_allclose(answers, expected, rtol=0, atol=1e-13)


def doubling(worker):
    count = worker.packed[0]
    worker.output[: 3 * count] = 2 * worker.packed[4 : 4 + 3 * count].view(np.float32)


@pytest.fixture
def words():
    llr = np.arange(21.0).reshape(7, 3)
    return llr, partial(CALL.answer_words, Word, 3, 2)


def test_the_next_batch_is_packed_while_one_runs(gpu, workers, words):
    (llr, call), answers, both = words, np.empty((7, 3)), workers(doubling, outputs=3)
    for _ in range(2):
        gpu.clear_log()
        assert call(list(map(Word, llr)), answers, *both) > 0
    np.testing.assert_array_equal(answers, 2 * llr)
    assert "".join({"cuGraphLaunch": "L", "cuStreamSynchronize": "w"}.get(name, "") for name in gpu.calls) == "LLwLwLww"


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("odd", [None, Word([1.0, 2.0]), Word([1.0, 2.0, np.inf])])
def test_an_unusual_item_or_output_is_left_to_numpy_with_no_run_under_way(gpu, workers, words, odd):
    (llr, call), both = words, workers(doubling, outputs=3)
    assert call([*map(Word, llr[:4]), odd, *map(Word, llr[5:])], np.empty((7, 3)), *both) is None
    assert gpu.calls.count("cuGraphLaunch") == gpu.calls.count("cuStreamSynchronize") > 1


def test_every_driver_status_is_checked(gpu, workers, words):
    (llr, call), both = words, workers(doubling, outputs=3)
    for _ in range(2):
        gpu.clear_log()
        call(list(map(Word, llr)), np.empty((7, 3)), *both)
    for number, name in enumerate(gpu.calls, start=1):
        gpu.clear_log()
        gpu.settings.failing_call = number
        assert call(list(map(Word, llr)), np.empty((7, 3)), *both) == (name, 2)
    gpu.settings.failing_call = 0


def test_it_lets_go_of_the_gil(workers, words):
    """Here the driver's function that launches only asks who has the GIL. Anything but 0 would be a failure."""
    (llr, call), (worker, _) = words, workers(doubling, outputs=3)
    worker.output[:] = 0
    worker.handles[3] = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    assert isinstance(call([Word(llr[0])], np.empty((1, 3)), worker, worker), float)
    assert ctypes.pythonapi.PyGILState_Check() == 1


def test_a_signal_ends_it_between_batches(gpu, workers, words):
    (llr, call), both = words, workers(doubling, outputs=3)
    call(list(map(Word, llr)), np.empty((7, 3)), *both)
    with both[0].driver.current():  # As if Ctrl-C came during the first wait.
        ctrl_c, stream = getattr(ctypes.CDLL(None), "raise"), ctypes.c_uint64(int(both[0].lane.stream))
        driver_library().cuLaunchHostFunc(stream, ctrl_c, ctypes.c_void_p(signal.SIGINT))
    for worker in both:
        worker.output[:] = 0
        worker.handles[3] = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value  # No Python runs.
    gpu.clear_log()
    with pytest.raises(KeyboardInterrupt):
        call(list(map(Word, llr)), np.empty((7, 3)), *both)
    assert gpu.calls.count("cuStreamSynchronize") == 2
