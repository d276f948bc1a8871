"""The GPU check's table: the benchmark subgraphs beside their peers and a plain copy."""

import importlib.util
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnxruntime

import onnxfuse
from onnxfuse.customops import gpu
from onnxfuse.sessions import CUDA
from tests.support.cuda.provider import has_real_provider
from tools import peers
from tools.subgraphs import workloads

COLUMNS = ("onnxfuse", "copy", "PyTorch", "torch.compile", "XLA", "onnxruntime")
COMPILED = ("torch.compile", "XLA")
CALLS = 10
# Compiling takes far longer than timing, so several processes prepare their rows at once.
PROCESSES = min(os.cpu_count(), 12)


def contenders(model, feeds, device, with_peers):
    arrays = [gpu.cupy().asarray(array) for array in feeds.values()]
    found = {"onnxfuse": lambda: onnxfuse.launch(model, arrays)}
    moved = sum(array.nbytes for array in [*arrays, *found["onnxfuse"]()])
    half = gpu.cupy().empty([moved // 2], np.uint8)
    found["copy"] = lambda: [half.copy()]
    if with_peers and importlib.util.find_spec("torch"):
        found |= peers.torch_contenders(model, feeds, device)
    if with_peers and importlib.util.find_spec("jax"):
        found |= peers.xla_contenders(model, feeds)
    if with_peers and has_real_provider():
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CUDA])
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda"))
        for output in model.graph.output:
            binding.bind_output(output.name, "cuda")
        found["onnxruntime"] = lambda: session.run_with_iobinding(binding) or []
    return found


def busy_seconds(call):
    """How long the GPU works for a call, by CUPTI. Neither Python nor the gaps between launches count."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in on_gpu) / CALLS / 1e6


def wall_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def assert_same_answers(found, label):
    results = {name: call() for name, call in found.items() if name in ("onnxfuse", *COMPILED)}
    ours = [array.get().ravel()[:: 1 + array.nbytes // 10**6] for array in results.pop("onnxfuse")]
    for name, arrays in results.items():
        for actual, theirs in zip(ours, arrays, strict=True):
            wanted = peers.to_numpy(theirs.ravel()[:: 1 + theirs.nbytes // 10**6])
            tolerance = 3e-2 if "float16" in label or actual.dtype == np.float16 else 1e-3
            agreed = np.isclose(actual, wanted, tolerance, tolerance, equal_nan=True).mean()
            assert agreed > 0.99, f"{label}: {name} agrees on {agreed:.0%} of the elements"


@contextmanager
def seats(count):
    """A process prepares with one seat. With them all, it has the GPU to itself."""
    with seats.gate:
        for _ in range(count):
            seats.free.acquire()
    try:
        yield
    finally:
        for _ in range(count):
            seats.free.release()


def share_seats(gate, free):
    seats.gate, seats.free = gate, free


def times_of(with_peers, row):
    workload, size, label = row
    with seats(1):
        found = contenders(workload.model, workload.feeds(size), "cuda", with_peers)
        assert_same_answers(found, label)
        for call in found.values():
            call()
        busy_seconds(found["copy"])  # the profiler's first use is slow
    with seats(PROCESSES):
        times = {name: busy_seconds(call) for name, call in found.items()}
        del found
        gpu.cupy().get_default_memory_pool().free_all_blocks()
        importlib.import_module("torch").cuda.empty_cache()
    return times


def rehearsed(row):
    workload, size, label = row
    found = contenders(workload.model, workload.feeds(size), "cpu", with_peers=True)
    assert_same_answers(found, label)
    return {name: wall_seconds(call) for name, call in found.items()}


def table(rehearsal, with_peers=True):
    print(f"\n| subgraph | size | {', us | '.join(COLUMNS)}, us | of copy |\n{'| --- ' * 9}|")
    if rehearsal:
        rows = [(w, "small", "add_rmsnorm | small") for w in workloads() if w.name == "add_rmsnorm"]
        return summary(rows, map(rehearsed, rows))
    rows = [(w, size, f"{w.name} | {size}") for size in ("full", "medium") for w in workloads()]
    halves = [
        (half, "full", f"{w.name} | full, float16") for w in workloads() if (half := w.in_float16()) != w
    ]
    context = multiprocessing.get_context("spawn")
    shared = context.Lock(), context.Semaphore(PROCESSES)
    with ProcessPoolExecutor(PROCESSES, context, share_seats, shared) as pool:
        return summary(rows + halves, pool.map(partial(times_of, with_peers), rows + halves))


def table_alone(rehearsal):
    return table(rehearsal, with_peers=False)


def summary(rows, all_times):
    gains = {}
    for (*_, label), times in zip(rows, all_times, strict=True):
        cells = [f"{times[name] * 1e6:,.1f}" if name in times else "" for name in COLUMNS]
        print(f"| {label} | {' | '.join(cells)} | {times['copy'] / times['onnxfuse']:.0%} |", flush=True)
        for name in list(times)[1:]:
            gains.setdefault(name, []).append(times[name] / times["onnxfuse"])
    return "; ".join(
        f"over {name}, geomean {statistics.geometric_mean(ratios):.2f}x and worst {min(ratios):.2f}x"
        for name, ratios in gains.items()
    )
