"""examples/host.c, built and run against the C library in one of onnxruntime's wheels."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from onnxfuse.format.groups import PREFIX

HEADER = Path(os.environ.get("ONNXRUNTIME_HEADER", "missing"))
SOURCE = Path(__file__).parents[2] / "examples" / "host.c"


def build_host(toolchain, package, folder):
    """`package` is the folder of an onnxruntime package for the toolchain's target."""
    is_windows = toolchain.suffix == ".dll"
    (library,) = package.glob("capi/onnxruntime.dll" if is_windows else "capi/libonnxruntime.so*")
    library = shutil.copy(library, folder / (library.name if is_windows else "libonnxruntime.so.1"))
    code = toolchain.compile(SOURCE.read_text(), [f"-I{HEADER.parent}", "-Wall", "-Werror"])
    program = folder / ("host.exe" if is_windows else "host")
    program.write_bytes(
        toolchain.link([code], [str(library), *([] if is_windows else ["-Wl,-rpath,$ORIGIN"])])
    )
    program.chmod(0o700)
    return program


def run_host(command, model, library, inputs):
    """Each output's bytes, and the number of kernels that ran. The files go in the model's folder."""
    folder = model.parent
    for number, array in enumerate(inputs):
        array.tofile(folder / f"input{number}.bin")
    shapes = [",".join(map(str, array.shape)) for array in inputs]
    subprocess.run([*command, model.name, f"./{library.name}", *shapes], cwd=folder, check=True)
    (profile,) = folder.glob("profile_*.json")
    outputs = [folder / f"output{number}.bin" for number in range(len(list(folder.glob("output*.bin"))))]
    return [path.read_bytes() for path in outputs], kernels_in(profile)


def kernels_in(profile):
    """How many times a group's kernel ran. The fallback shows as the plain ops."""
    events = json.loads(Path(profile).read_text())
    return sum(event["cat"] == "Node" and event["args"]["op_name"].startswith(PREFIX) for event in events)
