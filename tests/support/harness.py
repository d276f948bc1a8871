"""Kernels in a process of their own, built around harness.c."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnxfuse.customops.build import run_jobs, runtime_jobs
from onnxfuse.customops.toolchain import FLAGS, Toolchain, host
from tests.support.cuda import standin
from tests.support.running import block_jobs

ON_CUDA = -1
SANITISERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
MAIN = Path(__file__).with_suffix(".c").read_text()


def sanitised():
    return Toolchain(
        ("gcc", *SANITISERS, "-Wall", "-Wno-unused", "-Werror"), host().machine, "", (*FLAGS, "-Og")
    )


def cpu_harness(kernels, toolchain, folder, isas, launcher=()):
    blocks = block_jobs(kernels, toolchain, isas)
    objects = run_jobs([*runtime_jobs(kernels, "", toolchain, False), *blocks])
    return _harness(kernels, toolchain.link([toolchain.compile(MAIN), *objects], ()), folder, launcher)


def cuda_harness(kernels, folder):
    """The runtime, the stand-in driver and the kernels' CUDA source, all sanitised. NVRTC compiles it too."""
    cxx = standin.cxx(*SANITISERS)
    jobs = [*runtime_jobs(kernels, "", sanitised(), True), *standin.kernel_jobs(kernels, cxx)]
    jobs += standin.image_jobs(kernels, host())
    driver = folder / "libcuda.so.1"
    driver.write_bytes(standin.driver_library(cxx))
    # No CPU kernel is called, so none is compiled.
    jobs += block_jobs(kernels, host(), ())
    objects = [sanitised().compile(MAIN), *run_jobs(jobs), driver.read_bytes()]
    program = cxx.link(objects, ["-rdynamic"])
    return _harness(kernels, program, folder, ["env", f"LD_LIBRARY_PATH={folder}"])


@contextmanager
def _harness(kernels, content, folder, launcher):
    """Gives a function of (kernel, inputs, isa). The process must end cleanly, with nothing on stderr."""
    program = folder / "harness"
    program.write_bytes(content)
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
