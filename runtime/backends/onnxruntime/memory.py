"""What the sessions of all buckets share on the CPU: one copy of the weights, and one arena for the activations."""

import mmap
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends.cpu import is_forked
from graphkiln.runtime.backends.onnxruntime.library import TRIAL, ort


def read_aligned(file: Path) -> mmap.mmap | bytes:
    """A page-aligned copy of the file. A mapping, even a private one, would change when the file is overwritten."""
    if not (size := file.stat().st_size):
        return b""
    content = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with file.open("rb") as stream:
        stream.readinto(content)
    return content


def read_in_place(options: Any, file: Path, content: mmap.mmap | bytes) -> None:
    """Have the session read `content` in place of that external file. `content` must outlive the session."""
    if not hasattr(options, "add_external_initializers_from_files_in_memory"):  # 1.23, the last for Intel Macs.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.parent))
    elif content:
        options.add_external_initializers_from_files_in_memory([file.name], [content], [len(content)])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")


def share_arena(options: Any) -> None:
    """Use the shared arena. A forked child uses the plain heap, since a lost thread may hold the arena's lock."""
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if not is_forked():
        _register_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")


def shrink_arena() -> None:
    """Give back what no run is using. ONNX Runtime does that only at the end of a run."""
    if _register_arena.cache_info().currsize and not is_forked():
        options, shrinking = ort.SessionOptions(), ort.RunOptions()
        options.intra_op_num_threads = 1
        share_arena(options)
        shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        session = ort.InferenceSession(TRIAL, options, ["CPUExecutionProvider"])
        with suppress(Exception):  # The program may have registered an allocator that is no arena.
            session.run(None, {"x": np.zeros(2, np.float32)}, shrinking)


@cache
def _register_arena() -> None:
    """Register the shared arena. Only sessions that ask for it use it."""
    kind = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # The program has registered its own.
        ort.create_and_register_allocator(kind, ort.OrtArenaCfg(0, -1, -1, -1))
