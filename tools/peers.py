"""The benchmark subgraphs under PyTorch, JAX and OpenVINO, run from the same ONNX graph."""

import functools
import operator

import numpy as np
import onnx


def function_of(model, xp, on_device):
    """The graph as a Python function of arrays.

    `xp` is torch or jax.numpy; `on_device` converts a NumPy array.
    """
    known = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    # Sizes, axes and scalars are plain Python, as in a model that was written for the peer.
    constants = {
        name: a.tolist() if a.dtype == np.int64 or a.ndim == 0 else on_device(a) for name, a in known.items()
    }
    ops = _ops(xp)
    steps = [
        (
            ops[node.op_type],
            list(node.input),
            list(node.output),
            {a.name: _plain(a, xp) for a in node.attribute},
        )
        for node in model.graph.node
    ]
    inputs, outputs = ([value.name for value in values] for values in (model.graph.input, model.graph.output))

    def run(*arrays):
        values = dict(constants)
        values.update(zip(inputs, arrays, strict=True))
        for op, operands, results, attributes in steps:
            result = op(*[values[name] for name in operands], **attributes)
            values.update(zip(results, result if len(results) > 1 else [result], strict=True))
        return [values[name] for name in outputs]

    return run


def _plain(attribute, xp):
    value = onnx.helper.get_attribute_value(attribute)
    return getattr(xp, onnx.helper.tensor_dtype_to_np_dtype(value).name) if attribute.name == "to" else value


def _ops(xp):
    if xp.__name__ == "torch":
        nn = xp.nn.functional
        own = {
            "Erf": xp.erf,
            "Gelu": nn.gelu,
            "Cast": lambda x, to: x.to(to),
            "Transpose": lambda x, perm: x.permute(perm).contiguous(),
            "Split": lambda x, parts=None, *, axis, num_outputs=0: (
                x.split(parts, axis) if parts else x.chunk(num_outputs, axis)
            ),
            "Unsqueeze": lambda x, axes: x.unsqueeze(axes[0]),
            "Sigmoid": xp.sigmoid,
            "GatherElements": lambda x, indices, axis: x.gather(axis, indices),
            "LayerNormalization": lambda x, gamma, beta, axis: nn.layer_norm(x, x.shape[axis:], gamma, beta),
            "InstanceNormalization": lambda x, gamma, beta: nn.group_norm(x, x.shape[1], gamma, beta),
        }
    else:
        from jax import lax, nn

        def standardised(x):
            return nn.standardize(x.astype(xp.float32), -1).astype(x.dtype)

        own = {
            "Erf": lax.erf,
            "Gelu": functools.partial(nn.gelu, approximate=False),
            "Cast": lambda x, to: x.astype(to),
            "Transpose": lambda x, perm: x.transpose(perm),
            "Split": lambda x, parts=None, *, axis, num_outputs=0: xp.split(
                x, np.cumsum(parts[:-1]) if parts else num_outputs, axis
            ),
            "Unsqueeze": xp.expand_dims,
            "Sigmoid": nn.sigmoid,
            "GatherElements": xp.take_along_axis,
            "LayerNormalization": lambda x, gamma, beta, axis: standardised(x) * gamma + beta,
            "InstanceNormalization": lambda x, gamma, beta: standardised(x) * gamma[:, None] + beta[:, None],
        }

    def reduction(function):
        return lambda x, axes, keepdims=1: function(x, axis=tuple(axes), keepdims=bool(keepdims))

    def cut(x, starts, ends, axes):
        return x[(slice(None),) * axes[0] + (slice(starts[0], ends[0]),)]

    def shuffled(x, blocksize, mode):
        assert mode == b"CRD"
        n, _, h, w = x.shape
        blocks = own["Transpose"](x.reshape([n, -1, blocksize, blocksize, h, w]), [0, 1, 4, 2, 5, 3])
        return blocks.reshape([n, -1, h * blocksize, w * blocksize])

    functions = ["Sin", "Sqrt", "Tanh", "Exp", "Log", "Reciprocal", "Sign", "Round", "IsNaN", "Where", "Clip"]
    return {
        **own,
        **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "Neg", "Abs", "Pow")},
        **{name: getattr(xp, name.lower()) for name in functions},
        "Div": operator.truediv,
        "Less": operator.lt,
        "BitwiseAnd": operator.and_,
        "BitwiseXor": operator.xor,
        "Max": lambda a, b: xp.clip(a, b, None) if isinstance(b, float) else xp.maximum(a, b),
        "Min": xp.minimum,
        "Relu": nn.relu,
        "Softplus": nn.softplus,
        "LeakyRelu": lambda x, alpha: nn.leaky_relu(x, alpha),
        "Softmax": lambda x, axis: nn.softmax(x, axis),
        "LogSoftmax": lambda x, axis: nn.log_softmax(x, axis),
        "ReduceMean": reduction(xp.mean),
        "ReduceSum": reduction(xp.sum),
        "ReduceMin": reduction(xp.amin),
        "ReduceMax": reduction(xp.amax),
        "ReduceL2": lambda x, axes: xp.sqrt(reduction(xp.sum)(x * x, axes)),
        "Shape": lambda x: list(x.shape),
        "Reshape": lambda x, shape: x.reshape([size or x.shape[k] for k, size in enumerate(shape)]),
        "Slice": cut,
        "DepthToSpace": shuffled,
        "Concat": lambda *parts, axis: xp.concatenate(parts, axis=axis),
    }


def torch_contenders(model, feeds, device):
    """Op by op, and compiled from the traced graph, so that no guards are timed."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    def on_device(array):
        return torch.from_numpy(np.array(array)).to(device)

    function, arrays = function_of(model, torch, on_device), [on_device(array) for array in feeds.values()]
    compiled = torch._inductor.compile(
        make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*arrays), arrays
    )
    return {
        "PyTorch": functools.partial(function, *arrays),
        "torch.compile": functools.partial(compiled, *arrays),
    }


def xla_contenders(model, feeds):
    import jax

    function = jax.jit(function_of(model, jax.numpy, jax.numpy.asarray))
    return {"XLA": functools.partial(function, *map(jax.numpy.asarray, feeds.values()))}


def openvino_contenders(model, feeds, threads):
    import openvino

    graph = openvino.Core().read_model(model.SerializeToString())
    graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(graph, "CPU", settings).create_infer_request()
    return {"OpenVINO": lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()}


def to_numpy(array):
    """From any of the libraries. It waits for the array's computation."""
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)
