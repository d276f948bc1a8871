"""Makes the benchmark models that no hub has as ONNX: python -m tools.export RECIPE SOURCE OUT

It needs torch, transformers and onnxscript; `scikit_learn` needs skl2onnx, and `tensorflow` tf2onnx.
skl2onnx 1.20 needs scikit-learn 1.9 or earlier.
"""

import argparse

import numpy as np
import onnx


def _export(load, repository, call, arguments, free, output, dynamo=True):
    """`load` names a class of transformers, and `free` has each argument's free axes."""
    import torch
    import transformers

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, load).from_pretrained(repository, dtype=torch.float32)

        def forward(self, *tensors):
            return call(self.model, *tensors)

    tensors, names = tuple(map(torch.from_numpy, arguments.values())), list(arguments)
    axes = (
        {"dynamic_shapes": (tuple(free),)}
        if dynamo
        else {"dynamic_axes": dict(zip(names, free, strict=True))}
    )
    torch.onnx.export(
        Wrapper().eval(), tensors, output, input_names=names, dynamo=dynamo, external_data=False, **axes
    )


def _tokens():
    arguments = {name: np.ones((2, 16), np.int64) for name in ("input_ids", "attention_mask")}
    return arguments, [{0: "batch", 1: "length"}] * 2


def decoder(repository, output):
    def call(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask, use_cache=False).logits

    _export("AutoModelForCausalLM", repository, call, *_tokens(), output)


def cached_decoder(repository, output):
    """One step of DistilGPT-2, with the keys and values of all layers stacked."""
    import torch
    from transformers import DynamicCache

    def call(model, ids, past):
        cache = DynamicCache()
        for number, layer in enumerate(past):
            cache.update(layer[0], layer[1], number)
        logits = model(input_ids=ids, past_key_values=cache, use_cache=True).logits
        return logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])

    arguments = {"input_ids": np.ones((1, 1), np.int64), "past": np.ones((6, 2, 1, 12, 9, 64), np.float32)}
    _export("AutoModelForCausalLM", repository, call, arguments, [{}, {4: "length"}], output)


def torchscript(repository, output):
    def call(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    _export("AutoModel", repository, call, *_tokens(), output, dynamo=False)


def vision(repository, output):
    arguments = {"x": np.ones((2, 3, 224, 224), np.float32)}
    _export(
        "AutoModel", repository, lambda model, x: model(x).pooler_output, arguments, [{0: "batch"}], output
    )


def speech(repository, output):
    arguments = {"x": np.ones((2, 80, 3000), np.float32)}
    _export("AutoModel", repository, lambda model, x: model.encoder(x)[0], arguments, [{0: "batch"}], output)


def scikit_learn(_, output):
    from skl2onnx import to_onnx
    from sklearn.mixture import GaussianMixture
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import RobustScaler

    x = np.random.default_rng(0).standard_normal((2000, 16), np.float32)
    onnx.save(
        to_onnx(make_pipeline(RobustScaler(), GaussianMixture(8, random_state=0)).fit(x), x[:1]), output
    )


def tensorflow(_, output):
    """A transformer on a convolutional stem, with random weights, in TensorFlow's channels-last layout."""
    import tensorflow as tf
    import tf2onnx

    layers = tf.keras.layers
    x = image = layers.Input((128, 128, 3))
    for width in 32, 64, 128:
        x = layers.Activation("swish")(layers.BatchNormalization()(layers.Conv2D(width, 3, 2, "same")(x)))
    x = layers.Reshape((-1, 128))(x)
    for _ in range(4):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normal, normal)
        x = x + layers.Dense(128)(tf.keras.ops.gelu(layers.Dense(512)(layers.LayerNormalization()(x))))
    model = tf.keras.Model(image, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))
    signature = [tf.TensorSpec((None, 128, 128, 3), name="x")]
    tf2onnx.convert.from_function(tf.function(model), signature, opset=17, output_path=output)


def float16(path, output):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), output)


def qdq(path, output):
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        batches = iter([{"x": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    quantize_static(path, output, Reader(), activation_type=QuantType.QUInt8)


def transformer_optimiser(path, output):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(path, "bert", opt_level=0).save_model_to_file(output)


RECIPES = {
    recipe.__name__: recipe
    for recipe in (
        decoder,
        cached_decoder,
        torchscript,
        vision,
        speech,
        scikit_learn,
        tensorflow,
        float16,
        qdq,
        transformer_optimiser,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.export", description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("source", help="a repository on the hub, or an ONNX file; some recipes ignore it")
    parser.add_argument("output")
    given = parser.parse_args()
    RECIPES[given.recipe](given.source, given.output)
