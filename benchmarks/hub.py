"""The models that the benchmarks run, as ONNX files, and inputs for them.

PyTorch is imported only where a file is written, so that it does not count toward the memory of a side.
"""

import shutil
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

IMAGE = 1, 3, 224, 224
SEQUENCE = 1, 128
PADDING = 28  # tokens at the end of the sequence that the mask hides
CALIBRATION_SAMPLES = 8


class Source(NamedTuple):
    write: Callable[[Path], None]
    inputs: Callable[[np.random.Generator], dict[str, np.ndarray]]


def _export(model, shape, path, sizes=()):
    """`sizes` names the dimensions of the input that are left open. The first of them is the output's too."""
    import torch

    names = {
        "input_names": ["input"],
        "output_names": ["output"],
        "dynamic_axes": {"input": dict(sizes), "output": dict(list(dict(sizes).items())[:1])},
    }
    torch.onnx.export(model.eval(), (torch.zeros(shape),), path, dynamo=False, **names)


def _normal(shape, rng):
    return {"input": rng.standard_normal(shape, np.float32)}


def _classifier(module, repository, sizes=()):
    """One of timm's models. `module` has a function that is named as the repository is, up to its dot."""

    def write(path):
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        model = getattr(import_module(f"benchmarks.{module}"), repository.partition(".")[0])()
        model.load_state_dict(load_file(hf_hub_download(f"timm/{repository}", "model.safetensors")))
        _export(model, IMAGE, path, sizes)

    return Source(write, partial(_normal, IMAGE))


def _of_transformers(make, inputs):
    """A model with random weights, which `make` builds from the module `transformers`. It gives its first output."""

    def write(path):
        import torch
        import transformers

        class FirstOutput(torch.nn.Sequential):
            def forward(self, x):
                return self[0](x, **({} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}))[0]

        torch.manual_seed(0)
        model, example = FirstOutput(make(transformers)).eval(), inputs(np.random.default_rng(0))["input"]
        torch.onnx.export(model, (torch.from_numpy(example),), path, input_names=["input"], dynamo=False)

    return Source(write, inputs)


def _transposed(shape, channels, window, stride):
    """One transposed convolution with random weights, whose output is `stride` times as long as its input."""

    def write(path):
        import torch

        torch.manual_seed(0)
        kind = {3: torch.nn.ConvTranspose1d, 4: torch.nn.ConvTranspose2d}[len(shape)]
        _export(kind(shape[1], channels, window, stride, (window - stride) // 2), shape, path)

    return Source(write, partial(_normal, shape))


def _write_minilm(path, file="model"):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)


def _calibrated(name, form, activations):
    """One of the models by ONNX Runtime's static quantiser, with a scale for each channel of the weights."""

    def write(path):
        from onnxruntime import quantization

        rng = np.random.default_rng(1)
        samples = (MODELS[name].inputs(rng) for _ in range(CALIBRATION_SAMPLES))
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(samples, None)})
        kinds = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
        quantization.quantize_static(fetch(name, path.parent), path, reader(), per_channel=True, **kinds)

    return Source(write, MODELS[name].inputs)


def _sentence(rng):
    mask = np.ones(SEQUENCE, np.int64)
    mask[:, -PADDING:] = 0
    tokens = rng.integers(1000, 30000, SEQUENCE) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros(SEQUENCE, np.int64)}


MODELS = {
    "resnet18": _classifier("resnet", "resnet18.a1_in1k"),
    "resnet50": _classifier("resnet", "resnet50.a1_in1k"),
    "efficientnet_b0": _classifier("efficientnet", "efficientnet_b0.ra_in1k"),
    "minilm": Source(_write_minilm, _sentence),
    "convnext_tiny": _of_transformers(lambda T: T.ConvNextModel(T.ConvNextConfig()), partial(_normal, IMAGE)),
    "dinov2_small": _of_transformers(
        lambda T: T.Dinov2Model(T.Dinov2Config(hidden_size=384, num_attention_heads=6, attn_implementation="eager")),
        partial(_normal, IMAGE),
    ),
    "whisper_tiny_encoder": _of_transformers(
        lambda T: T.WhisperModel(T.WhisperConfig(attn_implementation="eager")).encoder, partial(_normal, (1, 80, 3000))
    ),
    "distilgpt2_token": _of_transformers(
        lambda T: T.GPT2LMHeadModel(T.GPT2Config(n_layer=6, use_cache=False, attn_implementation="eager")),
        lambda rng: {"input": rng.integers(50_000, size=(1, 1))},
    ),
    "transposed2d_4x4": _transposed((1, 256, 32, 32), 128, 4, 2),  # as in a generator of images
    "transposed2d_2x2": _transposed((1, 256, 56, 56), 128, 2, 2),  # as in a U-Net
    "transposed1d_16": _transposed((1, 256, 512), 128, 16, 8),  # as early in a vocoder
    "transposed1d_4": _transposed((1, 64, 16384), 32, 4, 2),  # and as late in one
}


_OPEN = {0: "batch", 2: "height", 3: "width"}
WITH_OPEN_SIZES = {
    "minilm": MODELS["minilm"],
    "resnet18_dynamic": _classifier("resnet", "resnet18.a1_in1k", _OPEN),
    "resnet50_dynamic": _classifier("resnet", "resnet50.a1_in1k", _OPEN),
}

# The float32 model is the part of a name before "_int8".
QUANTISED = {
    "minilm_int8": Source(partial(_write_minilm, file="model_quantized"), _sentence),
    "resnet50_int8": _calibrated("resnet50", "QDQ", "QUInt8"),
    "resnet50_int8_signed": _calibrated("resnet50", "QDQ", "QInt8"),
    "resnet50_int8_operators": _calibrated("resnet50", "QOperator", "QUInt8"),
    "efficientnet_b0_int8": _calibrated("efficientnet_b0", "QDQ", "QUInt8"),
}


def fetch(name, folder):
    """The model's file, which is made unless the folder has it."""
    path = Path(folder) / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (MODELS | WITH_OPEN_SIZES | QUANTISED)[name].write(unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path
