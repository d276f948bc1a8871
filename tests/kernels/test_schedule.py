import pytest

from onnxfuse.devices import Device
from onnxfuse.kernels.cpu.source import cpu_source
from onnxfuse.kernels.printing import show
from onnxfuse.kernels.schedule import schedule
from onnxfuse.kernels.statements import quoted
from tests.support.models import kernel_of
from tools.subgraphs import workloads


def printed(graph):
    return [line.strip() for line in show(kernel_of(graph)).splitlines()[1:]]


def targets(graph):
    """For each nest, what each of its passes writes."""
    nests = kernel_of(graph).nests
    return [
        [" ".join(stage.target.attr.name for stage in each.stages) for each in nest.passes] for nest in nests
    ]


def test_value_of_a_row_is_hoisted():
    assert printed("(float[N,M] x, float[N,1] a) => (float[N,M] y) { n = Neg(a)  y = Add(x, n) }") == [
        "for i0 < 40:",
        "%0: f32 = x1[i0]",
        "%1: f32 = neg(%0)",
        "for i1 < 56:",
        "%2: f32 = x0[56 i0 + i1]",
        "%3: f32 = add(%2, %1)",
        "y0[56 i0 + i1] = %3",
    ]


def test_costly_value_of_a_column_is_computed_once():
    assert targets("(float[N,M] x, float[M] a) => (float[N,M] y) { e = Exp(a)  y = Add(x, e) }") == [
        ["t0"],
        ["y0"],
    ]


def test_mask_of_integers_is_converted_once():
    graph = "(float[N,M] x, int64[M] mask) => (float[N,M] y) { f = Cast<to = 1>(mask)  y = Mul(x, f) }"
    assert targets(graph) == [["t0"], ["y0"]]


def test_short_rows_are_reduced_side_by_side():
    (nest,) = kernel_of("(float[N,10] x) => (float[N,10] y) { y = Softmax(x) }").nests
    assert (nest.sizes, nest.reduces_rows) == ((10, 40), False)


def test_small_image_is_pooled_as_one_row():
    (nest,) = kernel_of("(float[N,C,7,7] x) => (float[N,C,1,1] y) { y = GlobalAveragePool(x) }").nests
    assert (nest.sizes[-2:], nest.reduces_rows) == ((7, 7), True)


def test_index_along_a_row_is_counted_in_registers():
    assert "of_count" in cpu_source(kernel_of("(float[N,M] x) => (float[N,M] y) { y = Trilu(x) }"))


def test_loss_takes_the_logarithm_only_of_what_it_picks():
    kernel = kernel_of(
        "(float[N,M] x, int64[N,1] k) => (float[N,1] y) { p = LogSoftmax(x)  y = GatherElements<axis = 1>(p, k) }"
    )
    assert {kernel.example.count(buffer.shape) for buffer in kernel.scratch} == {40}


def test_outputs_of_one_shape_share_a_pass():
    graph = "(float[N,M] x, float[M] a) => (float[M] n, float[N,M] s, float[N,M] y) { n = Neg(a)  s = Add(x, n)  y = Relu(s) }"
    assert targets(graph) == [["y0"], ["y1 y2"]]


def test_softmax_keeps_its_exponentials_for_the_last_pass():
    assert printed("(float[N,M] x) => (float[N,M] y) { y = Softmax(x) }") == [
        "for i0 < 40:",
        "for i1 < 56:",
        "%0: f32 = x0[56 i0 + i1]",
        "t0[i0] peak= %0",
        "%0: f32 = t0[i0]",
        "for i1 < 56:",
        "%1: f32 = x0[56 i0 + i1]",
        "%2: f32 = sub(%1, %0)",
        "%3: f32 = exp_of_negative(%2)",
        "t2[i0] sum= %3",
        "t1[56 i0 + i1] = %3",
        "%0: f32 = t2[i0]",
        "%1: f32 = div(1.0, %0)",
        "t3[i0] = %1",
        "%0: f32 = t3[i0]",
        "for i1 < 56:",
        "%1: f32 = t1[56 i0 + i1]",
        "%2: f32 = mul(%1, %0)",
        "y0[56 i0 + i1] = %2",
    ]


@pytest.mark.parametrize("device", Device)
def test_unheard_of_norm_between_transposes_is_one_nest(device):
    kernel = kernel_of("""(float[B,C,T] x) => (float[B,C,T] y) <int64[1] last = {-1}> { t = Transpose<perm = [0, 2, 1]>(x)
        lo = ReduceMin(t, last)  hi = ReduceMax(t, last)  d = Sub(t, lo)  span = Sub(hi, lo)  u = Div(d, span)
        n = ReduceL1(u, last)  v = Div(u, n)  y = Transpose<perm = [0, 2, 1]>(v) }""")
    (nest,) = schedule(kernel.body, device).nests
    assert len([each for each in nest.passes if not each.once]) == 3
    assert not any(nest.is_across(x) for x in nest.operands if x.attr in kernel.inputs + kernel.outputs)


def test_norm_keeps_a_costly_sum_and_centres_it_again():
    graph = """(float16[N,M] x, float16[N,M] skip, float16[M] g) => (float16[N,M] y) {
        s = Add(x, skip)  y = LayerNormalization(s, g) }"""
    ((first, _, second, *_),) = targets(graph)
    assert (len(first.split()), len(second.split())) == (2, 1)


def test_totals_without_their_axes_are_not_copied():
    graph = "(float[N,M] x) => (float[M] y) <int64[1] down = {0}> { y = ReduceSum<keepdims = 0>(x, down) }"
    assert targets(graph) == [["y0"]]


def test_ops_share_a_total_that_both_need():
    graph = """(float[N,M] x) => (float[N,1] best, int64[N,1] place) <int64[1] last = {1}> {
        best = ReduceMax(x, last)  place = ArgMax<axis = 1>(x) }"""
    assert targets(graph)[0][0] == "y0"


@pytest.mark.parametrize(("bias", "row"), [("64,1,1", 196), ("14", 14), ("1", 64 * 196)])
def test_row_takes_in_the_axes_that_all_operands_run_along(bias, row):
    (nest,) = kernel_of(f"(float[64,14,14] x, float[{bias}] b) => (float[] y) {{ y = Add(x, b) }}").nests
    assert nest.row == row


def passes_that_call(name, graph):
    passes = [each for nest in kernel_of(graph).nests for each in nest.passes]
    return sum(any(v.op == "call" and v.attr.stem == name for v in each.values) for each in passes)


def test_costly_value_is_computed_once_across_a_reshape():
    graph = """(float[N,M,4] x) => (float[N,K] y) <int64[2] rows = {0, -1}> {
        e = Erf(x)  r = Reshape(e, rows)  y = Softmax(r) }"""
    assert passes_that_call("erf", graph) == 1


def test_costly_value_is_computed_once_between_reductions_of_different_axes():
    graph = """(float[N,M] x) => (float[N,M] y) <int64[1] down = {0}, int64[1] along = {1}> {
        m = ReduceMax(x, down)  d = Sub(x, m)  e = Erf(d)  s = ReduceSum(e, along)  y = Sub(e, s) }"""
    assert passes_that_call("erf", graph) == 1


def test_transposed_embedding_is_fetched_in_whole_rows():
    (*_, nest) = kernel_of("""(float[V,192] table, int64[T] ids) => (float[192,T] y) {
        rows = Gather(table, ids)  y = Transpose(rows) }""").nests
    assert nest.sizes[-1] == 192


def test_keys_that_are_flattened_to_be_transposed_move_once():
    graph = """(float[B,50,384] k) => (float[B,6,64,50] y)
        <int64[4] split = {-1, 50, 6, 64}, int64[3] flat = {-1, 50, 64}, int64[4] back = {-1, 6, 64, 50}> {
        r = Reshape(k, split)  heads = Transpose<perm = [0, 2, 1, 3]>(r)  f = Reshape(heads, flat)
        t = Transpose<perm = [0, 2, 1]>(f)  y = Reshape(t, back) }"""
    assert targets(graph) == [["y0"]]


def test_halves_of_a_join_share_a_pass():
    rope = next(workload.model for workload in workloads() if workload.name == "rope")
    assert targets(rope) == [["y0 y0"]]


def test_mask_is_computed_and_not_stored():
    graph = """(float[T,T] x) => (float[T,T] y) { s = Shape(x)  ones = ConstantOfShape<value = bool[1] {1}>(s)
        mask = Trilu<upper = 0>(ones)  n = Neg(x)  y = Where(mask, x, n) }"""
    assert targets(graph) == [["y0"]]


def test_mish_takes_one_exponential():
    lines = printed("(float[N] x) => (float[N] y) { s = Softplus(x)  y = Tanh(s) }")
    assert "%1: f32 = tanh_softplus(%0)" in lines


def test_source_is_headed_by_its_formula_and_holds_no_names():
    source = cpu_source(kernel_of("(float[N] secret) => (float[N] y) { y = Elu<alpha = 0.5>(secret) }"))
    assert source.splitlines()[1] == "//   y0 = Elu(x0, alpha=0.5)"
    assert "secret" not in source


def test_quoted_text_cannot_end_a_string_or_a_comment():
    assert quoted('a"\\\n*/??/é') == r'"a\042\134\012\052\057\077\077\057\303\251"'
