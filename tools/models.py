"""Optimises and times whole models: python -m tools.models [--profile] [--openvino] [NAME]...

The limit is the speed-up if all but matrix products, convolutions and the like took no time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime

from onnxfuse.benching.profile import HEAVY, by_op, heavy_share, profile
from onnxfuse.benching.setting import Setting
from onnxfuse.timing import race
from tools import sessions
from tools.zoo import MAIN, MODELS

ROUNDS = 11
COLUMNS = (
    "model",
    "onnxruntime, ms",
    "speed-up",
    "limit",
    "OpenVINO",
    "session",
    "`optimize`, s",
    "its MB / model's",
    "check",
)


def optimise(path, folder):
    """Runs the command with an empty cache. Returns the fused model, seconds, megabytes and check."""
    output = Path(folder, "fused.onnx")
    command = [sys.executable, "-m", "onnxfuse", "optimize", path, "-o", output, "--device", "cpu", "--json"]
    start = time.perf_counter()
    environment = {**os.environ, "ONNXFUSE_CACHE": str(Path(folder, "cache"))}
    # A process starts with its parent's peak memory, so a small one in between runs the command.
    probe = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    probe += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    said = subprocess.check_output([sys.executable, "-c", probe, *command], env=environment)
    report, _, peak = said.strip().rpartition(b"\n")
    return output, time.perf_counter() - start, int(peak) / 1024, json.loads(report)["model_check"]["outcome"]


def openvino_call(path, feeds):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": sessions.THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    try:
        request = openvino.compile_model(path, "CPU", settings).create_infer_request()
        request.infer(feeds)
    except RuntimeError:
        return {}
    return {"OpenVINO": lambda: request.infer(feeds, share_inputs=True, share_outputs=True)}


def created(model, library=None):
    """A session as any host would make it, and the seconds that took."""
    start, options = time.perf_counter(), sessions.options()
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model, options), time.perf_counter() - start


def measure(name, arguments):
    fetch, feeds = MODELS[name]
    path = fetch()
    with tempfile.TemporaryDirectory() as folder:
        output, took, megabytes, check = optimise(path, folder)
        (plain, before), (fused, after) = created(path), created(output, output.with_suffix(".so"))
        contenders = {"plain": lambda: plain.run(None, feeds), "fused": lambda: fused.run(None, feeds)}
        contenders |= openvino_call(path, feeds) if arguments.openvino else {}
        # Each ratio is taken within a short round, since a machine's speed drifts.
        rounds = [race(contenders, rounds=1, turn=0.05) for _ in range(ROUNDS)]
        gains = {
            key: statistics.median(times["plain"] / times[key] for times in rounds) for key in contenders
        }
        seconds = statistics.median(times["plain"] for times in rounds)
        ways = [(path, None), (output, output.with_suffix(".so"))][: 1 + arguments.profile]
        profiles = [profile(Setting(threads=sessions.THREADS), *way, feeds) for way in ways]
    heavy = heavy_share(profiles[0])
    cells = [name, f"{seconds * 1e3:.3g}", f"**{gains['fused']:.2f}**"]
    cells += [
        f"{1 / heavy:.2f}" if heavy else "",
        f"{gains['OpenVINO']:.2f}" if "OpenVINO" in gains else "",
    ]
    cells += [
        f"{after / before:.2f}",
        f"{took:.0f}",
        f"{megabytes:.0f} / {path.stat().st_size / 2**20:.0f}",
        check,
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    for ops in map(by_op, profiles if arguments.profile else ()):
        light = sum(total["calls"] for op, total in ops.items() if not HEAVY.search(op))
        listed = ", ".join(f"{op} {t['ms']:.2f} ms ({t['calls']:.0f})" for op, t in list(ops.items())[:12])
        print(f"    {light:.0f} light nodes; {listed}")
    return gains["fused"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--profile", action="store_true", help="also list the time by op, before and after")
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO, which must be installed")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|")
    gains = {name: measure(name, arguments) for name in arguments.names}
    if gains.keys() >= set(MAIN):
        print(f"\ngeomean of the first {len(MAIN)}: {statistics.geometric_mean(map(gains.get, MAIN)):.2f}x")


if __name__ == "__main__":
    main()
