"""The published models that the benchmarks run, as ONNX files, and inputs for them."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

IMAGE = 1, 3, 224, 224
SEQUENCE = 1, 128
PADDING = 28  # tokens at the end of the sequence that the mask hides


class Published(NamedTuple):
    write: Callable[[Path], None]
    inputs: Callable[[np.random.Generator], dict[str, np.ndarray]]


def _write_resnet(path):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.resnet import resnet18

    model = resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    torch.onnx.export(model, (torch.zeros(IMAGE),), path, input_names=["input"], output_names=["logits"], dynamo=False)


def _write_minilm(path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def _image(rng):
    return {"input": rng.standard_normal(IMAGE, np.float32)}


def _sentence(rng):
    mask = np.ones(SEQUENCE, np.int64)
    mask[:, -PADDING:] = 0
    tokens = rng.integers(1000, 30000, SEQUENCE) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros(SEQUENCE, np.int64)}


MODELS = {"resnet18": Published(_write_resnet, _image), "minilm": Published(_write_minilm, _sentence)}


def fetch(name, folder):
    """The model's file, which is downloaded unless the folder has it."""
    path = Path(folder) / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        MODELS[name].write(unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path
