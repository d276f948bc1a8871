"""The generated code under sanitisers, against guard pages, and on Arm."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from onnx import TensorProto

from onnxfuse.checking.check import check
from onnxfuse.customops.build import run_jobs
from onnxfuse.customops.toolchain import for_target, host
from tests.support import layouts
from tests.support.harness import cpu_harness, sanitised
from tests.support.mixed_graphs import mixed_graph
from tests.support.models import kernel_of
from tests.support.random_graphs import TYPES, each_op_of, random_graph
from tests.support.running import block_jobs, runnable_isas

ARM_LIBC = Path("/usr/aarch64-linux-gnu")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def assert_right(models, toolchain, folder, isas, launcher=()):
    kernels = list({kernel.body: kernel for kernel in map(kernel_of, models)}.values())
    with cpu_harness(kernels, toolchain, folder, isas, launcher) as run:
        compared = [check(kernel, [partial(run, kernel, isa=isa) for isa in isas]) for kernel in kernels]
    assert sum(map(bool, compared)) >= 0.8 * len(kernels)


def suite(dtypes, seeds):
    return [model for dtype in dtypes for model in each_op_of(dtype)] + [
        (mixed_graph if seed % 3 else random_graph)(seed) for seed in seeds
    ]


@needs("gcc")
@pytest.mark.parametrize(("dtypes", "seeds"), [([TensorProto.FLOAT], ()), ([TensorProto.INT32], range(6))])
def test_gcc_build_is_clean_under_sanitisers(dtypes, seeds, tmp_path):
    assert_right(suite(dtypes, seeds), sanitised(), tmp_path, {0, runnable_isas()[-1]})


@pytest.mark.parametrize("compiler", [host, pytest.param(sanitised, marks=needs("gcc"))])
def test_last_instruction_set_compiles_on_any_cpu(compiler):
    """The other tests compile only what they can run. GCC is slow at it, and gets a few kernels."""
    if len(runnable_isas()) == len(host().isas):
        pytest.skip("the other tests run it here")
    kernels = [layouts.kernel_for(name) for name in ("rows", "columns", "interleaved", "best")]
    kernels += map(kernel_of, suite(TYPES, range(12))) if compiler is host else ()
    assert all(run_jobs(block_jobs(kernels, compiler(), [len(host().isas) - 1])))


@needs("gcc")
def test_tiles_and_tasks_are_clean_under_sanitisers(tmp_path):
    kernels = {name: layouts.kernel_for(name) for name in layouts.CASES}
    with cpu_harness(list(kernels.values()), sanitised(), tmp_path, [0]) as run:
        for name, kernel in kernels.items():
            layouts.assert_right_at_every_shape(name, kernel, [partial(run, kernel, isa=0)])


def test_masked_tails_touch_nothing_past_a_tensor(tmp_path):
    assert_right(suite([TensorProto.UINT8], range(24)), host(), tmp_path, runnable_isas())


@needs("qemu-aarch64")
@pytest.mark.skipif(not ARM_LIBC.is_dir(), reason="needs Debian's libc6-arm64-cross")
def test_neon_build_is_right(tmp_path):
    launcher = ["qemu-aarch64", "-L", ARM_LIBC]
    assert_right(suite(TYPES, range(12)), for_target("linux-aarch64"), tmp_path, [0], launcher)
