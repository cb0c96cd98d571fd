#!/usr/bin/env python3
"""A 24-layer transformer's memory and step time, under expandable segments and under streamalloc.

With no arguments it runs each work under both, each in a process of its own. Needs a GPU.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

import streamalloc.torch

WORKS = ("train", "train without synchronising", "train with prefetching", "graphs")
WIDTH = 1024
STEPS = 40
WARM_UP_STEPS = 10
REPLAYS = 5


def used_mib() -> float:
    free, total = torch.cuda.mem_get_info()
    return float(total - free) / 2**20


def new_batch(rows: int, length: int) -> torch.Tensor:
    return torch.randn(rows, length, WIDTH, device="cuda", dtype=torch.bfloat16)


def batches() -> Iterator[torch.Tensor]:
    return (new_batch(16, random.randrange(64, 1024)) for _ in range(STEPS))


def prefetched_batches() -> Iterator[torch.Tensor]:
    """Uploads each batch on a second stream, one step ahead."""
    source = torch.randn(16 * 1024 * WIDTH, dtype=torch.bfloat16).pin_memory()
    side = torch.cuda.Stream()

    def upload() -> torch.Tensor:
        rows = source[: 16 * random.randrange(64, 1024) * WIDTH].view(16, -1, WIDTH)
        with torch.cuda.stream(side):
            return rows.to("cuda", non_blocking=True)

    ahead = upload()
    for _ in range(STEPS):
        torch.cuda.current_stream().wait_stream(side)
        ahead.record_stream(torch.cuda.current_stream())
        batch, ahead = ahead, upload()
        yield batch


def train(model: torch.nn.Module, work: str) -> tuple[float, float, list[float]]:
    """Returns the most MiB in use, the mean seconds of a step, and the losses."""
    optimiser, peak, losses, start = torch.optim.AdamW(model.parameters()), 0.0, [], 0.0
    for step, batch in enumerate(prefetched_batches() if "prefetching" in work else batches()):
        if step == WARM_UP_STEPS:
            torch.cuda.synchronize()
            start = time.perf_counter()
        loss = model(batch).float().square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
        if work == "train":
            torch.cuda.synchronize()
        peak = max(peak, used_mib())
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / (STEPS - WARM_UP_STEPS)
    return peak, seconds, [loss.item() for loss in losses]


def serve(model: torch.nn.Module) -> tuple[float, float, list[float]]:
    """As `train`, for a graph of each batch size in one pool. A step replays them all."""
    graphs, pool, side, peak = [], torch.cuda.graph_pool_handle(), torch.cuda.Stream(), 0.0
    with torch.no_grad(), torch.cuda.stream(side):
        for rows in (32, 16, 8, 4, 2, 1):
            batch, graph = new_batch(rows, 512), torch.cuda.CUDAGraph()
            eager = model(batch)
            with torch.cuda.graph(graph, pool=pool, stream=side):
                output = model(batch)
            graphs.append((graph, batch, output, eager))
            peak = max(peak, used_mib())
        for graph, _, output, eager in graphs:
            graph.replay()
            if not torch.equal(output, eager):
                sys.exit("a graph disagrees with the direct run")
        start = time.perf_counter()
        for graph, *_ in graphs * REPLAYS:
            graph.replay()
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / REPLAYS
        return peak, seconds, [eager.float().sum().item() for *_, eager in graphs]


def measure(allocator: str, work: str) -> None:
    if allocator == "streamalloc":
        streamalloc.torch.install()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    random.seed(0)
    before = used_mib()
    layer = torch.nn.TransformerEncoderLayer(
        WIDTH, 16, 4 * WIDTH, dropout=0.0, batch_first=True, device="cuda", dtype=torch.bfloat16
    )
    model = torch.nn.TransformerEncoder(layer, 24, enable_nested_tensor=False)
    peak, seconds, results = serve(model) if work == "graphs" else train(model, work)
    print(json.dumps([peak - before, seconds, results]))


def run(allocator: str, work: str) -> Any:  # noqa: ANN401
    settings = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    if allocator == "expandable":
        settings["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    command = [sys.executable, __file__, allocator, work]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main() -> int:
    missed = 0
    for work in WORKS:
        theirs, ours = run("expandable", work), run("streamalloc", work)
        verdicts = {
            "memory": ours[0] <= theirs[0],
            "time": ours[1] <= 1.02 * theirs[1],
            "results": ours[2] == theirs[2],
        }
        short = [name for name, is_met in verdicts.items() if not is_met]
        missed += len(short)
        print(
            f"{work}: {ours[0]:.0f} MiB against {theirs[0]:.0f}, "
            f"{ours[1] * 1e3:.1f} ms against {theirs[1] * 1e3:.1f}",
            *(f"SHORT: {name}" for name in short),
            flush=True,
        )
    return int(missed > 0)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(main())
    measure(*sys.argv[1:])
