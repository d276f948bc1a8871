"""Times tools/workloads: python -m tools.benchmark [--peers] [SET_KIND_OR_NAME]...

The sets are `tuned` and `held_out`. --peers adds OpenVINO, TorchInductor and XLA, which must be installed.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxfuse
from onnxfuse.format import groups
from onnxfuse.kernels.schedule import schedule
from onnxfuse.timing import race
from tools import floors, peers, sessions
from tools.subgraphs import SIZES, workloads

PEERS = ("onnxruntime", "OpenVINO", "torch.compile", "XLA")


def set_of(workload):
    return "held_out" if workload.held_out else "tuned"


def other_peers(model, feeds):
    import jax
    import torch

    torch.set_num_threads(sessions.THREADS)
    xla = peers.xla_contenders(model, feeds)["XLA"]
    return {
        **peers.openvino_contenders(model, feeds, sessions.THREADS),
        "torch.compile": peers.torch_contenders(model, feeds, "cpu")["torch.compile"],
        "XLA": lambda: jax.block_until_ready(xla()),
    }


def assert_same_answers(contenders, label):
    ours = contenders["onnxfuse"]()
    for name, call in contenders.items():
        for wanted, theirs in zip(ours, call(), strict=True):
            tolerance = 2e-2 if wanted.dtype == np.float16 else 1e-3
            agreed = np.isclose(peers.to_numpy(theirs), wanted, tolerance, tolerance).mean()
            assert agreed > 0.999, f"{label}: {name} agrees on {agreed:.1%} of the elements"


def floor(workload, feeds, results, folder):
    """The seconds, and what sets them."""
    shapes = {name: array.shape for name, array in feeds.items()}
    planned = onnxfuse.optimize(
        workload.model, folder / "planned.onnx", device="cpu", shapes=shapes, check=False
    )
    kernels = map(schedule, groups.stored(onnx.load(planned.model))[1])
    read, written = (sum(array.nbytes for array in arrays) for arrays in (feeds.values(), results))
    return max((floors.of_memory(read, written), "memory"), (floors.of_arithmetic(kernels), "arithmetic"))


def measure(workload, folder, with_peers):
    """For each size, the contenders' seconds. One library, built with no sizes given, serves them all."""
    result = onnxfuse.optimize(workload.model, folder / f"{workload.name}.onnx", device="cpu", check=False)
    plain, fused = sessions.pair(workload.model.SerializeToString(), result.model)
    found = {}
    for size in SIZES:
        feeds = workload.feeds(size)
        contenders = {
            "onnxfuse": lambda feeds=feeds: fused.run(None, feeds),
            "onnxruntime": lambda feeds=feeds: plain.run(None, feeds),
        }
        # The small size times each one's Python binding, so only that of onnxruntime compares.
        contenders |= other_peers(workload.model, feeds) if with_peers and size != "small" else {}
        assert_same_answers(contenders, f"{workload.name}, {size}")
        found[size] = times = race(contenders, rounds=7, turn=0.05)
        ours = times["onnxfuse"]
        cells = [f"{times[peer] / ours:.2f}" if peer in times else "" for peer in PEERS]
        least, bound = (0, "") if size == "small" else floor(workload, feeds, fused.run(None, feeds), folder)
        cells.append(bound and f"{least / ours:.0%}, {bound}")
        print(f"| {workload.name} | {size} | {ours * 1e6:,.1f} | {' | '.join(cells)} |", flush=True)
    return found


def summary(results):
    timed = [by_size[size] for by_size in results for size in SIZES[1:]]
    host = [times["onnxruntime"] / times["onnxfuse"] for times in timed]
    best = [min(times[peer] for peer in PEERS if peer in times) / times["onnxfuse"] for times in timed]
    small = min(by_size["small"]["onnxruntime"] / by_size["small"]["onnxfuse"] for by_size in results)
    return (
        f"geomean {statistics.geometric_mean(host):.2f}x over onnxruntime and "
        f"{statistics.geometric_mean(best):.2f}x over the best peer; "
        f"worst case {min(best):.2f}x; worst small size {small:.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wanted", nargs="*", metavar="SET_KIND_OR_NAME")
    parser.add_argument("--peers", action="store_true")
    arguments = parser.parse_args()
    chosen = [
        w for w in workloads() if not arguments.wanted or {set_of(w), w.kind, w.name} & {*arguments.wanted}
    ]
    print(f"| subgraph | size | us | over {' | over '.join(PEERS)} | of its floor |\n{'| --- ' * 8}|")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for workload in sorted(chosen, key=lambda workload: workload.held_out):
            results.setdefault(set_of(workload), []).append(measure(workload, Path(folder), arguments.peers))
    for name, found in results.items():
        print(f"\n{name}: {summary(found)}")


if __name__ == "__main__":
    main()
