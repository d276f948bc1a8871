from onnxfuse.kernels.cpu.source import cpu_source
from onnxfuse.kernels.printing import show
from onnxfuse.kernels.statements import quoted
from tests.support.models import kernel_of


def printed(graph):
    return [line.strip() for line in show(kernel_of(graph)).splitlines()[1:]]


def test_value_of_a_row_is_hoisted():
    assert printed("(float[N,M] x, float[N,1] a) => (float[N,M] y) { n = Neg(a)  y = Add(x, n) }") == [
        "for each row of [x0.0|x1.0, x0.1|x1.1]:",
        "%0: f32 = x1[i2, i1]",
        "%1: f32 = neg(%0)",
        "for each element:",
        "%2: f32 = x0[i2, i1]",
        "%3: f32 = add(%2, %1)",
        "y0 = %3",
    ]


def test_costly_value_of_a_column_is_computed_once():
    kernel = kernel_of("(float[N,M] x, float[M] a) => (float[N,M] y) { e = Exp(a)  y = Add(x, e) }")
    assert [[store.buffer.name for store in nest.stores] for nest in kernel.nests] == [["t0"], ["y0"]]


def test_outputs_of_one_shape_share_a_pass():
    kernel = kernel_of("""(float[N,M] x, float[M] a) => (float[M] n, float[N,M] s, float[N,M] y) {
        n = Neg(a)  s = Add(x, n)  y = Relu(s) }""")
    assert [len(nest.stores) for nest in kernel.nests] == [1, 2]


def test_mish_takes_one_exponential():
    lines = printed("(float[N] x) => (float[N] y) { s = Softplus(x)  y = Tanh(s) }")
    assert "%1: f32 = tanh_softplus(%0)" in lines


def test_source_is_headed_by_its_formula_and_holds_no_names():
    source = cpu_source(kernel_of("(float[N] secret) => (float[N] y) { y = Elu<alpha = 0.5>(secret) }"))
    assert source.splitlines()[1] == "//   y0 = Elu(x0, alpha=0.5)"
    assert "secret" not in source


def test_quoted_text_cannot_end_a_string_or_a_comment():
    assert quoted('a"\\\n*/??/é') == r'"a\042\134\012\052\057\077\077\057\303\251"'
