"""The C interface, as include/streamalloc.h declares it."""

import ctypes
import dataclasses
import importlib.util
from ctypes import c_bool, c_int, c_uint32, c_uint64, c_void_p

_GPU = 2
_Visitor = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_uint64, c_uint32, c_uint32)


@dataclasses.dataclass(frozen=True)
class Stats:
    """A pool's counters for device memory. The header says what each means."""

    live_blocks: int = 0
    live_bytes: int = 0
    pending_bytes: int = 0
    cached_bytes: int = 0
    graph_held_bytes: int = 0
    free_bytes: int = 0
    reserved_bytes: int = 0
    limit_bytes: int = 0
    unlocked_bytes: int = 0
    largest_free_block: int = 0
    peak_reserved_bytes: int = 0
    peak_live_bytes: int = 0
    total_allocations: int = 0
    total_frees: int = 0
    total_allocated_bytes: int = 0
    failed_allocations: int = 0
    rejected_frees: int = 0
    driver_allocations: int = 0
    metadata_allocations: int = 0
    metadata_bytes: int = 0
    generic_bytes: int = 0
    immutable_bytes: int = 0
    scratch_bytes: int = 0
    io_tensor_bytes: int = 0


@dataclasses.dataclass(frozen=True, order=True)
class Block:
    """A live block. Its size is after rounding."""

    address: int
    size: int


def _locate() -> str:
    spec = importlib.util.find_spec("streamalloc._native")
    if spec is None or spec.origin is None:
        raise ImportError("streamalloc has no library here; install the package with pip")
    return spec.origin


PATH = _locate()
_native = ctypes.CDLL(PATH)
_native.streamalloc_torch_pool.argtypes = [c_int]
_native.streamalloc_torch_pool.restype = c_void_p
_native.streamalloc_pool_stats.argtypes = [c_void_p, c_uint32, c_void_p]
_native.streamalloc_pool_stats.restype = c_bool
_native.streamalloc_pool_visit_blocks.argtypes = [c_void_p, _Visitor, c_void_p]
_native.streamalloc_pool_visit_blocks.restype = c_bool


def address_of(function: str) -> int | None:
    return ctypes.cast(getattr(_native, function), c_void_p).value


def stats(device: int) -> Stats:
    values = (c_uint64 * len(dataclasses.fields(Stats)))()
    pool = _native.streamalloc_torch_pool(device)
    if pool and not _native.streamalloc_pool_stats(pool, _GPU, values):
        raise RuntimeError("streamalloc could not read its counters; the cause is on stderr")
    return Stats(*values)


def blocks(device: int) -> list[Block]:
    found: list[Block] = []
    visitor = _Visitor(lambda _, address, size, *__: found.append(Block(address, size)))
    pool = _native.streamalloc_torch_pool(device)
    if pool and not _native.streamalloc_pool_visit_blocks(pool, visitor, None):
        raise RuntimeError("streamalloc could not list its blocks; the cause is on stderr")
    return sorted(found)
