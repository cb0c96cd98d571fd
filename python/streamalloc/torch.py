"""streamalloc as PyTorch's CUDA allocator.

import streamalloc.torch
streamalloc.torch.install()  # before anything uses the GPU
"""

import functools
from typing import Any

from . import _library
from ._library import Block, Stats

__all__ = ["Block", "Stats", "install", "mem_pool_allocator", "snapshot", "stats"]

_HOOKS = {
    "set_record_stream_fn": "streamalloc_torch_record_stream",
    "set_reset_fn": "streamalloc_torch_empty_cache",
    "set_memory_fraction_fn": "streamalloc_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "streamalloc_torch_begin_pool",
    "set_end_allocate_to_pool_fn": "streamalloc_torch_end_pool",
    "set_release_pool": "streamalloc_torch_release_pool",
}


def _cuda() -> Any:  # noqa: ANN401
    """Imports PyTorch late, so that this module can be imported without it."""
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("streamalloc needs a GPU, and PyTorch finds none that it can use")
    return torch.cuda


@functools.cache
def install() -> None:
    """Makes streamalloc the allocator of every CUDA tensor. Calling it again does nothing.

    Raises RuntimeError if there is no GPU, or if PyTorch has already used one.
    """
    cuda = _cuda()
    if cuda.is_initialized():
        raise RuntimeError(
            "streamalloc.torch.install() comes too late, since PyTorch has already used the GPU; "
            "call it right after the imports"
        )
    allocator = cuda.memory.CUDAPluggableAllocator(
        _library.PATH, "streamalloc_torch_tensor_alloc", "streamalloc_torch_ordered_free"
    )
    for setter, hook in _HOOKS.items():
        getattr(allocator.allocator(), setter)(_library.address_of(hook))
    cuda.memory.change_current_allocator(allocator)


@functools.cache
def mem_pool_allocator() -> Any:  # noqa: ANN401
    """The argument for `torch.cuda.MemPool`, in a program that keeps PyTorch's own allocator."""
    allocator = _cuda().memory.CUDAPluggableAllocator(
        _library.PATH, "streamalloc_torch_segment_alloc", "streamalloc_torch_segment_free"
    )
    return allocator.allocator()


def _index(device: int | None) -> int:
    cuda = _cuda()
    if device is None:
        return int(cuda.current_device()) if cuda.is_initialized() else 0
    if not 0 <= device < cuda.device_count():
        raise ValueError(f"there is no CUDA device {device}")
    return device


def stats(device: int | None = None) -> Stats:
    """The counters of a device, by default the current one. All are 0 before its first tensor."""
    return _library.stats(_index(device))


def snapshot(device: int | None = None) -> list[Block]:
    """The live blocks of a device, by default the current one, in order of address."""
    return _library.blocks(_index(device))
