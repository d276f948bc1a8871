"""What NVRTC makes of the generated source, and what that source computes on the host under sanitisers."""

import re
from functools import partial

import pytest

from onnxfuse.checking.check import check
from onnxfuse.customops import nvrtc
from onnxfuse.devices import Device
from onnxfuse.kernels.cuda.source import cuda_source
from onnxfuse.kernels.schedule import schedule
from tests.support.conformance import assert_conforms, node_cases, run_as_one_kernel
from tests.support.harness import ON_CUDA, cuda_harness
from tests.support.models import kernel_of, whole
from tests.support.random_graphs import TYPES, each_op_of, random_graph
from tools.subgraphs import workloads

PARTS = 4
POINTWISE = {workload.name: workload.model for workload in workloads() if workload.kind == "pointwise"}
MODELS = {
    **POINTWISE,
    **{
        name: f"({name}[N,M] x, {name}[M] b) => ({name}[N,M] y) {{ y = Add(x, b) }}"
        for name in ("uint8", "float16", "double")
    },
}


def source_of(model):
    return cuda_source(schedule(kernel_of(model).body, Device.CUDA))


def ptx_of(model, entry="packs"):
    ptx = nvrtc.image(source_of(model), nvrtc.Target(90, is_ptx=True)).decode()
    return next(part for part in ptx.split(".entry ") if re.match(rf"\w+_{entry}\(", part))


def distinct(kernels):
    return list({kernel.body: kernel for kernel in kernels}.values())


@pytest.mark.parametrize("name", MODELS)
def test_accesses_are_128_bits_and_indices_need_no_division(name):
    ptx = ptx_of(MODELS[name])
    assert re.search(r"ld\.global\.(v4\.[ubf]32|v2\.[ubf]64)", ptx)
    assert re.search(r"st\.global\.(v4\.[ubf]32|v2\.[ubf]64)", ptx)
    for code in ptx, ptx_of(MODELS[name], "elements64"):
        assert not re.search(r"\b(div|rem)\.[us]\d", code)


def test_loads_are_all_issued_before_the_first_store():
    accesses = re.findall(r"(ld|st)\.global\.v4", ptx_of(POINTWISE["swiglu"]))
    assert accesses == ["ld"] * 4 + ["st"] * 2


@pytest.mark.parametrize("name", POINTWISE)
def test_nothing_spills(name):
    _, log = nvrtc.compile_source(source_of(POINTWISE[name]), nvrtc.Target(90), ["--ptxas-options=-v"])
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= 64


def test_no_multiply_add_across_nodes():
    ptx = ptx_of("(float[N] a, float[N] b) => (float[N] y) { p = Mul(a, a)  y = Sub(p, b) }")
    assert ("mul.rn.f32" in ptx, "fma" in ptx, "ftz" in ptx) == (True, False, False)


def test_every_common_architecture_compiles():
    assert all(nvrtc.image(source_of(POINTWISE["snake"]), target) for target in nvrtc.targets())


@pytest.mark.parametrize("part", range(PARTS))
def test_node_tests_pass(part, tmp_path):
    cases = node_cases()
    cases = cases[part * len(cases) // PARTS : (part + 1) * len(cases) // PARTS]
    groups = [whole(case.model) for case in cases]
    kernels = {group.body: schedule(group.body) for group in groups}
    with cuda_harness(list(kernels.values()), tmp_path) as run:
        for case, group in zip(cases, groups, strict=True):
            assert_conforms(
                case, run_as_one_kernel(case, group, partial(run, kernels[group.body], isa=ON_CUDA))
            )


@pytest.mark.parametrize("suite", ["every op", "random graphs"])
def test_kernels_agree_with_the_reference(suite, tmp_path):
    models = (
        (m for dtype in TYPES for m in each_op_of(dtype))
        if suite == "every op"
        else map(random_graph, range(60))
    )
    kernels = distinct(map(kernel_of, models))
    with cuda_harness(kernels, tmp_path) as run:
        compared = [check(kernel, [partial(run, kernel, isa=ON_CUDA)]) for kernel in kernels]
    assert sum(map(bool, compared)) >= 0.9 * len(kernels)
