"""Builds for each target, and runs what can be run here: python -m tools.targets [TARGET]...

A library of the elementwise ops must link, and export only its entry points. Then the benchmark subgraphs
run in examples/host.c, against the C library in the target's own onnxruntime wheel, which pip downloads.
It needs Linux on x86-64, ONNXRUNTIME_HEADER, and Debian's llvm, qemu-user, libstdc++6-arm64-cross and wine.
"""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from onnxfuse.customops.build import build
from onnxfuse.customops.toolchain import TARGETS, for_target
from onnxfuse.format import groups
from onnxfuse.kernels.schedule import schedule
from tests.support.c_host import HEADER, build_host, run_host
from tests.support.models import kernel_of, rewritten
from tests.support.random_graphs import TYPES, each_op_of
from tests.support.running import host_session
from tools.subgraphs import workloads

ENTRY_POINTS = {
    "RegisterCustomOps",
    *(f"onnxfuse_{name}" for name in ("domain", "find", "has_cuda", "isa", "run")),
}
# By suffix: a command that lists exports, and their pattern. Mach-O's own start with two underscores.
LISTERS = {
    ".so": ("llvm-nm -D --defined-only", r" (\w+)$"),
    ".dylib": ("llvm-nm --extern-only --defined-only", r" _([^_]\w*)$"),
    ".dll": ("llvm-readobj --coff-exports", r"Name: (\w+)$"),
}
WHEELS = {
    "linux-x86_64": "manylinux_2_28_x86_64",
    "linux-aarch64": "manylinux_2_28_aarch64",
    "windows-x86_64": "win_amd64",
}
CORTEX_A72 = "Features: fp asimd\nCPU implementer: 0x41\nCPU architecture: 8\nCPU part: 0xd08\n"


def launcher(name, folder):
    """What runs a target's programs here."""
    if name != "linux-aarch64":
        return ["wine"] if name == "windows-x86_64" else []
    # onnxruntime crashes on an x86 machine's /proc/cpuinfo. qemu looks for each file under this root first.
    (root := folder / "root" / "proc").mkdir(parents=True)
    (root / "cpuinfo").write_text("".join(f"processor: {k}\n{CORTEX_A72}\n" for k in range(os.cpu_count())))
    (root.parent / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return ["qemu-aarch64", "-cpu", "cortex-a72", "-L", root.parent]


def check_exports(toolchain, folder):
    kernels = {kernel.body: kernel for dtype in TYPES for kernel in map(kernel_of, each_op_of(dtype))}
    library = folder / f"ops{toolchain.suffix}"
    library.write_bytes(build(list(kernels.values()), "domain", toolchain))
    command, pattern = LISTERS[toolchain.suffix]
    listed = subprocess.check_output([*command.split(), library], text=True)
    assert set(re.findall(pattern, listed, re.MULTILINE)) == ENTRY_POINTS, listed


def onnxruntime_for(platform, folder):
    wanted = ["--platform", platform, "--only-binary", ":all:", f"onnxruntime=={onnxruntime.__version__}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "-d", folder, *wanted], check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "wheel")
    return folder / "wheel" / "onnxruntime"


def check_workload(workload, toolchain, command, folder):
    """Against the original model under this machine's onnxruntime. Returns how many kernels ran."""
    fused, _ = rewritten(workload.model)
    domain, bodies = groups.stored(fused)
    folder.mkdir()
    onnx.save(fused, model := folder / "model.onnx")
    library = model.with_suffix(toolchain.suffix)
    library.write_bytes(build(list(map(schedule, bodies)), domain, toolchain))
    feeds = workload.feeds("medium")
    outputs, kernels = run_host(command, model, library, feeds.values())
    assert kernels == len(groups.calls(fused)), f"{workload.name}: only {kernels} kernels ran"
    for content, wanted in zip(outputs, host_session(workload.model).run(None, feeds), strict=True):
        tolerance = 1e-2 if wanted.dtype == np.float16 else 1e-4
        actual = np.frombuffer(content, wanted.dtype).reshape(wanted.shape)
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, err_msg=workload.name)
    return kernels


def check_target(name, folder):
    toolchain = for_target(name)
    check_exports(toolchain, folder)
    if name not in WHEELS:
        return "built, and not run"
    command = [*launcher(name, folder), build_host(toolchain, onnxruntime_for(WHEELS[name], folder), folder)]
    counts = [check_workload(w, toolchain, command, folder / w.name) for w in workloads()]
    return (
        f"{sum(counts)} kernels of {len(counts)} models are right under onnxruntime {onnxruntime.__version__}"
    )


def main(names):
    if not HEADER.is_file():
        sys.exit("set ONNXRUNTIME_HEADER to the path of onnxruntime_c_api.h")
    os.environ.setdefault("WINEDEBUG", "-all")
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {check_target(name, Path(folder))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
