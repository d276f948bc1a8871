"""Kernels in a process of their own, built around harness.c."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnxfuse.customops.build import objects


@contextmanager
def harness(kernels, toolchain, folder, launcher=()):
    """Gives a function of (kernel, inputs, isa). The process must end cleanly, with nothing on stderr."""
    main = toolchain.compile(Path(__file__).with_suffix(".c").read_text())
    program = folder / "harness"
    program.write_bytes(toolchain.link([main, *objects(kernels, "", toolchain)], flags=()))
    program.chmod(0o700)
    pipe = subprocess.PIPE
    with subprocess.Popen([*launcher, program], stdin=pipe, stdout=pipe, stderr=pipe) as process:

        def receive(count, dtype=np.int64):
            content = process.stdout.read(count * np.dtype(dtype).itemsize)
            assert len(content) == count * np.dtype(dtype).itemsize, process.stderr.read().decode()
            return np.frombuffer(content, dtype)

        def run(kernel, inputs, isa):
            process.stdin.write(np.int64([kernels.index(kernel), isa]).tobytes())
            for array in inputs:
                process.stdin.write(
                    np.int64([array.ndim, *array.shape, array.nbytes]).tobytes() + array.tobytes()
                )
            process.stdin.flush()
            shapes = [receive(receive(1)[0]) for _ in kernel.outputs]
            typed = zip(shapes, kernel.outputs, strict=True)
            return [receive(shape.prod(), output.dtype.numpy()).reshape(shape) for shape, output in typed]

        yield run
        _, errors = process.communicate()
    assert (process.returncode, errors.decode()) == (0, "")
