"""What NVRTC makes of the generated source, and what that source computes on the host under sanitisers."""

import re
from collections import defaultdict
from functools import partial

import pytest

from onnxfuse.checking.check import check
from onnxfuse.customops import nvrtc
from onnxfuse.devices import Device
from onnxfuse.kernels.cuda.source import cuda_source
from onnxfuse.kernels.schedule import schedule
from tests.support import layouts
from tests.support.conformance import assert_conforms, node_cases, run_as_one_kernel
from tests.support.harness import ON_CUDA, cuda_harness
from tests.support.mixed_graphs import mixed_graph
from tests.support.models import kernel_of, whole
from tests.support.random_graphs import TYPES, each_op_of, random_graph
from tools.subgraphs import workloads

PARTS, CASES_EACH = 4, 2
WORKLOADS = {workload.name: workload.model for workload in workloads()}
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
    # A pack is as long as the widest operand allows.
    wide = set(re.findall(r"(ld|st)\.global\.(?:v4\.[ubf]32|v2\.[ubf]64)", ptx))
    assert wide == {"requantise": {"ld"}, "srgb_to_linear": {"st"}}.get(name, {"ld", "st"})
    for code in ptx, ptx_of(MODELS[name], "elements64"):
        assert not re.search(r"\b(div|rem)\.[us]\d", code)


def test_loads_are_all_issued_before_the_first_store():
    accesses = re.findall(r"(ld|st)\.global\.v4", ptx_of(POINTWISE["swiglu"]))
    assert accesses == ["ld"] * 4 + ["st"] * 2


@pytest.mark.parametrize("name", ["add_rmsnorm", "masked_softmax"])
def test_held_row_is_loaded_once_and_reduced_by_shuffles(name):
    ptx = ptx_of(WORKLOADS[name], "held")
    assert re.search(r"ld\.global(\.nc)?\.v4.*shfl\.sync\.bfly.*st\.global\.v4", ptx, re.DOTALL)
    assert not re.search(r"\b(div|rem)\.[us]\d|\.local", ptx)
    # Four packs of each tensor: the weights are loaded after the reduction, and the mask's packs are narrower.
    assert len(re.findall(r"ld\.global(?:\.nc)?\.v4", ptx)) == {"add_rmsnorm": 12, "masked_softmax": 4}[name]


def test_transpose_goes_through_shared_memory():
    ptx = ptx_of("(float[N,M] x) => (float[M,N] y) { y = Transpose(x) }", "tiles")
    assert re.search(r"ld\.global.*st\.shared.*bar\.sync.*ld\.shared.*st\.global", ptx, re.DOTALL)


@pytest.mark.parametrize("name", WORKLOADS)
def test_nothing_spills(name):
    _, log = nvrtc.compile_source(source_of(WORKLOADS[name]), nvrtc.Target(90), ["--ptxas-options=-v"])
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= (64 if name in POINTWISE else 128)


def test_no_multiply_add_across_nodes():
    ptx = ptx_of("(float[N] a, float[N] b) => (float[N] y) { p = Mul(a, a)  y = Sub(p, b) }")
    assert ("mul.rn.f32" in ptx, "fma" in ptx, "ftz" in ptx) == (True, False, False)


def test_every_common_architecture_compiles():
    assert all(nvrtc.image(source_of(POINTWISE["snake"]), target) for target in nvrtc.targets())


@pytest.mark.parametrize("part", range(PARTS))
def test_node_tests_pass(part, tmp_path):
    # An expanded case is an op written out in others, which the CPU's tests have already lowered.
    by_op = defaultdict(list)
    for case in node_cases():
        if "_expanded" not in case.name:
            by_op[case.model.graph.node[-1].op_type].append(case)
    # An op with many cases gets an even sample. tools/gpu_check.py runs them all.
    cases = [case for own in by_op.values() for case in own[:: -(-len(own) // CASES_EACH)]]
    cases = cases[part * len(cases) // PARTS : (part + 1) * len(cases) // PARTS]
    groups = [whole(case.model) for case in cases]
    kernels = {group.body: schedule(group.body) for group in groups}
    with cuda_harness(list(kernels.values()), tmp_path) as run:
        for case, group in zip(cases, groups, strict=True):
            assert_conforms(
                case, run_as_one_kernel(case, group, partial(run, kernels[group.body], isa=ON_CUDA))
            )


SUITES = {
    "every op": lambda: (model for dtype in TYPES for model in each_op_of(dtype)),
    "random graphs": lambda: map(random_graph, range(20)),
    "mixed graphs": lambda: map(mixed_graph, range(12)),
}


@pytest.mark.parametrize("suite", SUITES)
def test_kernels_agree_with_the_reference(suite, tmp_path):
    kernels = distinct(map(kernel_of, SUITES[suite]()))
    with cuda_harness(kernels, tmp_path) as run:
        compared = [check(kernel, [partial(run, kernel, isa=ON_CUDA)]) for kernel in kernels]
    assert sum(map(bool, compared)) >= 0.9 * len(kernels)


def test_every_layout(tmp_path):
    kernels = {name: layouts.kernel_for(name) for name in layouts.CASES}
    with cuda_harness(list(kernels.values()), tmp_path) as run:
        for name, kernel in kernels.items():
            layouts.assert_right_at_every_shape(name, kernel, [partial(run, kernel, isa=ON_CUDA)])
