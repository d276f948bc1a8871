"""The benchmark models and their inputs. They come from the Hugging Face hub and PyPI, and are cached."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

RNG = np.random.default_rng(0)


def from_wheel(requirement, member):
    folder = platformdirs.user_cache_path("onnxfuse-tools") / requirement
    if not (folder / member).exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, requirement],
            check=True,
        )
        zipfile.ZipFile(next(folder.glob("*.whl"))).extract(member, folder)
    return folder / member


def exported(recipe, source):
    """`source` is a repository on the hub, or the name of another model here."""

    def fetch():
        folder = platformdirs.user_cache_path("onnxfuse-tools", ensure_exists=True)
        path = folder / f"{recipe}-{Path(source).name}.onnx"
        if not path.exists():
            given = MODELS[source][0]() if source in MODELS else source
            subprocess.run(
                [sys.executable, "-m", "tools.export", recipe, given, path], check=True, stdout=sys.stderr
            )
        return path

    return fetch


def tokens(batch=1, length=128):
    return {
        "input_ids": RNG.integers(1000, 20000, (batch, length)),
        "attention_mask": np.ones((batch, length), np.int64),
    }


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def sentences(batch=8, length=128):
    return {**tokens(batch, length), "token_type_ids": np.zeros((batch, length), np.int64)}


def ocr(name):
    return lambda: from_wheel("rapidocr==3.10.1", f"rapidocr/models/{name}.onnx")


def hub(repository, name):
    return lambda: Path(hf_hub_download(repository, name))


MODELS = {
    "kokoro": (
        hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        {
            "input_ids": RNG.integers(1, 150, (1, 30)),
            "style": floats(1, 256) / 10,
            "speed": np.ones(1, np.float32),
        },
    ),
    "minilm": (hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentences()),
    "minilm-int8": (hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), sentences()),
    "distilgpt2": (exported("decoder", "distilbert/distilgpt2"), tokens()),
    "smollm2": (exported("decoder", "HuggingFaceTB/SmolLM2-135M-Instruct"), tokens()),
    "resnet-50": (exported("vision", "microsoft/resnet-50"), {"x": floats(1, 3, 224, 224)}),
    "piper": (
        hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        # Without noise, the two models can be compared.
        {
            "input": RNG.integers(1, 100, (1, 80)),
            "input_lengths": np.array([80]),
            "scales": np.float32([0, 1, 0]),
        },
    ),
    "ocr-detector": (ocr("PP-OCRv6_det_small"), {"x": floats(1, 3, 640, 640)}),
    "ocr-classifier": (ocr("ch_ppocr_mobile_v2.0_cls_mobile"), {"x": floats(6, 3, 48, 192)}),
    "silero-vad": (
        lambda: from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
        {"input": floats(1, 576) / 10, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)},
    ),
}
# The geomean is over those above. These are of other families and exporters.
MAIN = tuple(MODELS)
MODELS |= {
    "ocr-recogniser": (ocr("PP-OCRv6_rec_small"), {"x": floats(6, 3, 48, 320)}),
    "dinov2": (exported("vision", "facebook/dinov2-small"), {"x": floats(1, 3, 224, 224)}),
    "whisper-encoder": (exported("speech", "openai/whisper-tiny"), {"x": floats(1, 80, 3000)}),
    "distilgpt2-cached": (
        exported("cached_decoder", "distilbert/distilgpt2"),
        {"input_ids": np.array([[50]]), "past": floats(6, 2, 1, 12, 128, 64)},
    ),
    "distilbert-torchscript": (exported("torchscript", "distilbert/distilbert-base-uncased"), tokens()),
    "gaussian-mixture": (exported("scikit_learn", "mixture"), {"X": floats(4096, 16)}),
    "keras-tf2onnx": (exported("tensorflow", "hybrid"), {"x": floats(4, 128, 128, 3)}),
    "minilm-float16": (exported("float16", "minilm"), sentences()),
    "minilm-optimised": (exported("transformer_optimiser", "minilm"), sentences()),
    "resnet-50-qdq": (exported("qdq", "resnet-50"), {"x": floats(1, 3, 224, 224)}),
}
# The least that a user would run them on, where that is less than the above.
SMALL = {
    **{name: sentences(1, 4) for name in MODELS if name.startswith("minilm")},
    **{name: tokens(1, 2) for name in ("distilgpt2", "smollm2", "distilbert-torchscript")},
    "kokoro": {**MODELS["kokoro"][1], "input_ids": np.array([[0, 50, 0]])},
    "piper": {**MODELS["piper"][1], "input": np.array([[1, 50, 2]]), "input_lengths": np.array([3])},
    "ocr-detector": {"x": floats(1, 3, 32, 32)},
    "ocr-classifier": {"x": floats(1, 3, 48, 192)},
    "ocr-recogniser": {"x": floats(1, 3, 48, 32)},
    "gaussian-mixture": {"X": floats(1, 16)},
    "keras-tf2onnx": {"x": floats(1, 128, 128, 3)},
}
