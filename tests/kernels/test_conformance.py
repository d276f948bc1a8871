"""ONNX's node tests, rewritten as --fuse-all does and run under onnxruntime with no fallback."""

import pytest

from onnxfuse.format import groups
from onnxfuse.kernels.ops.table import TABLE
from tests.support.conformance import assert_conforms, feeds_of, node_cases
from tests.support.models import rewritten
from tests.support.running import kernel_session, library_for, run

PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_node_tests_pass_in_kernels(part):
    # An expanded case is another written out in simpler ops, and slow to compile. Most have close twins.
    expanded = [case for case in node_cases() if "_expanded" in case.name]
    cases = [*(case for case in node_cases() if "_expanded" not in case.name), *expanded[::3]][part::PARTS]
    models = [rewritten(case.model, fuse_all=True)[0] for case in cases]
    library = library_for(*models)
    for case, fused in zip(cases, models, strict=True):
        assert all(groups.is_group(node) or node.op_type == "Shape" for node in fused.graph.node), case.name
        assert_conforms(case, run(kernel_session(fused, library.path), feeds_of(case)))


def test_every_op_has_a_node_test():
    tested = {node.op_type for case in node_cases() for node in case.model.graph.node}
    # test_reductions.py has the one that is onnxruntime's.
    assert {name for domain, name in TABLE if not domain} - tested == {
        "SimplifiedLayerNormalization",
    }
