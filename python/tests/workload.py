"""Runs everything under one allocator, and prints a Report as JSON. check.py starts it."""

import contextlib
import ctypes
import dataclasses
import json
import sys
import time
import traceback
from collections.abc import Callable

import torch
import torchvision
from report import Report

import streamalloc.torch
from streamalloc import _library

STEPS = 40
BATCH = (64, 3, 128, 128)
ELEMENTS = 1 << 18
SLEEP_CYCLES = 400_000_000
MIB = 1 << 20


def install_ordered_pair() -> None:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _library.PATH, "streamalloc_torch_ordered_alloc", "streamalloc_torch_ordered_free"
    )
    hook = _library.address_of("streamalloc_torch_record_stream")
    allocator.allocator().set_record_stream_fn(hook)
    torch.cuda.memory.change_current_allocator(allocator)


def train() -> tuple[list[float], list[float]]:
    """Returns each step's loss and seconds."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18(weights=None, num_classes=10).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(BATCH, device="cuda")
    labels = torch.randint(10, BATCH[:1], device="cuda")
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def filled(value: float) -> torch.Tensor:
    return torch.full((ELEMENTS,), value, device="cuda")


def holds(tensor: torch.Tensor, value: float) -> bool:
    return bool((tensor == value).all())


def take_free_memory() -> list[torch.Tensor]:
    """Writes 7 over whatever a small pool is willing to hand out."""
    return [filled(7.0) for _ in range(32)]


def survives_race(record: bool) -> bool:
    """Frees a tensor that a delayed side stream has yet to read."""
    side = torch.cuda.Stream()
    # Loading a kernel may wait for the device, so the first round only warms up.
    for _ in range(2):
        copy, source = filled(0.0), filled(1.0)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLEEP_CYCLES)
            copy.copy_(source)
        if record:
            source.record_stream(side)
        del source
        take_free_memory()
        raced = not side.query()
        torch.cuda.synchronize()
    if not raced:
        raise RuntimeError("the side stream finished too soon to race")
    return holds(copy, 1.0)


def survives_unrecorded_read(is_graph_output: bool) -> bool:
    """Frees a side stream's tensor before the default stream reads it, and allocates on a third.

    PyTorch never moves memory between streams, so programs do this without `record_stream`.
    """
    side, third = torch.cuda.Stream(), torch.cuda.Stream()
    size, results = 64 * ELEMENTS, []
    for _ in range(8):
        torch.cuda.empty_cache()
        copy, graph = torch.zeros(size, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph) if is_graph_output else torch.cuda.stream(side):
            source = torch.ones(size, device="cuda")
        if is_graph_output:
            graph.replay()
        torch.cuda.synchronize()
        torch.cuda._sleep(SLEEP_CYCLES)
        copy.copy_(source)
        del source, graph
        with torch.cuda.stream(third):
            others = [torch.full((size,), 7.0, device="cuda") for _ in range(4)]
        raced = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        results.append((raced, holds(copy, 1.0)))
        del others
    if not any(raced for raced, _ in results):
        raise RuntimeError("the default stream finished too soon to race")
    return all(is_intact for _, is_intact in results)


def graph_keeps_its_memory() -> bool:
    """Replays a graph that writes to a tensor freed since the capture."""
    source, graph = filled(1.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scratch = source * 2
        result = scratch + 1
    address = scratch.data_ptr()
    del scratch
    others = take_free_memory()
    graph.replay()
    apart = all(abs(other.data_ptr() - address) >= other.nbytes for other in others)
    return apart and holds(result, 3.0) and all(holds(other, 7.0) for other in others)


def is_refused(size: int) -> bool:
    try:
        torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError as error:
        return "CUDA out of memory" in str(error) and holds(filled(1.0), 1.0)
    return False


def empty_cache_gives_memory_back() -> bool:
    torch.empty(4096 * MIB, dtype=torch.uint8, device="cuda")
    before = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    return bool(torch.cuda.mem_get_info()[0] - before >= 4000 * MIB)


def the_memory_fraction_holds() -> bool:
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(0.1)
    held = is_refused(total // 8) and not is_refused(total // 16)
    torch.cuda.set_per_process_memory_fraction(1.0)
    return held and not is_refused(total // 8)


def tensors_are_aligned_and_listed() -> bool:
    sizes = [1, 200, 700, 1300, 70_000, 3 * MIB + 1] * 3
    tensors = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    blocks = {block.address: block.size for block in streamalloc.torch.snapshot()}
    return sum(blocks.values()) == streamalloc.torch.stats().live_bytes and all(
        tensor.data_ptr() % 512 == 0 and blocks[tensor.data_ptr()] >= tensor.nbytes
        for tensor in tensors
    )


def a_tensor_outlives_its_external_stream() -> bool:
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuStreamCreate(ctypes.byref(handle), 1) != 0:
        return False
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        tensor = filled(2.0)
    torch.cuda.synchronize()
    survived = driver.cuStreamDestroy_v2(handle) == 0 and holds(tensor, 2.0)
    del tensor
    torch.cuda.empty_cache()
    return survived and holds(filled(1.0), 1.0)


def installing_late_is_an_error() -> bool:
    try:
        streamalloc.torch.install()
    except RuntimeError as error:
        return "too late" in str(error)
    return False


def passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except RuntimeError:
        traceback.print_exc()
        return False


def main(allocator: str) -> None:
    scope = contextlib.ExitStack()
    if allocator == "install":
        streamalloc.torch.install()
    elif allocator == "ordered pair":
        install_ordered_pair()
    elif allocator == "MemPool":
        pool = torch.cuda.MemPool(streamalloc.torch.mem_pool_allocator())
        scope.enter_context(torch.cuda.use_mem_pool(pool))
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False

    with scope:
        # First, while the pool is small enough for a freed block to be the next one handed out.
        checks = {
            "record_stream protects a tensor": passes(lambda: survives_race(record=True)),
            "the same race corrupts it without": passes(lambda: not survives_race(record=False)),
        }
        losses, seconds = train()
        peak = streamalloc.torch.stats().peak_reserved_bytes
        if allocator in ("pytorch", "MemPool"):
            own_peak = torch.cuda.max_memory_reserved()
            checks["PyTorch's statistics work"] = own_peak > 0
            checks["installing late is an error"] = installing_late_is_an_error()
        checks["the pool is used only if asked"] = (peak > 0) == (allocator != "pytorch")
        peak = peak or own_peak
        checks["the loss falls"] = losses[-1] < losses[0]
        checks["an empty tensor is null"] = torch.empty(0, device="cuda").data_ptr() == 0
        checks["out of memory raises"] = passes(lambda: is_refused(1 << 42))
    checks["a graph keeps its memory"] = passes(graph_keeps_its_memory)
    checks["a tensor read without record_stream is intact"] = passes(
        lambda: survives_unrecorded_read(is_graph_output=False)
    )
    checks["a deleted graph's output is intact"] = passes(
        lambda: survives_unrecorded_read(is_graph_output=True)
    )
    if allocator == "install":
        for check in (
            empty_cache_gives_memory_back,
            the_memory_fraction_holds,
            tensors_are_aligned_and_listed,
            a_tensor_outlives_its_external_stream,
        ):
            checks[check.__name__.replace("_", " ")] = passes(check)
    elif allocator == "MemPool":
        del pool
        torch.cuda.empty_cache()
        checks["its memory goes back"] = streamalloc.torch.stats().reserved_bytes < peak
    checks["no free is rejected"] = streamalloc.torch.stats().rejected_frees == 0

    setting = f"ResNet-18, {STEPS} steps of {BATCH}, PyTorch {torch.__version__}"
    report = Report(f"{setting}, {torch.cuda.get_device_name()}", losses, seconds, peak, checks)
    print(json.dumps(dataclasses.asdict(report)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    freed_at_exit = filled(0.0)
