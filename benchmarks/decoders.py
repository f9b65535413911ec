"""Language models with caches, as the common exporters write them. Each gives the logits of its last token alone."""

import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


def _downloaded(repository):
    from huggingface_hub import hf_hub_download

    files = [hf_hub_download(repository, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    return Path(files[0]).parent


def _by_pytorch(repository, folder, dynamo):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(_downloaded(repository), dtype=torch.float32)

    class Step(torch.nn.Sequential):
        def forward(self, ids, mask, positions, past):
            cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
            logits = self[0](ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
            return logits[0], *(each for layer in cache.layers for each in (layer.keys, layer.values))

    with torch.no_grad():
        first = model(torch.ones((1, 5), dtype=torch.int64)).past_key_values
    past = [each for layer in first.layers for each in (layer.keys, layer.values)]
    example = torch.ones((1, 3)).long(), torch.ones((1, 8)).long(), torch.arange(5, 8)[None], past
    caches = [f"{layer}.{kind}" for layer in range(len(first.layers)) for kind in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in caches)]
    names = {"input_names": inputs, "output_names": ["logits", *(f"present.{name}" for name in caches)]}
    axes = [{1: "sequence_length"}, {1: "total_sequence_length"}, {1: "sequence_length"}]
    cached = [{2: "past_sequence_length"}] * len(past)
    sizes = {"dynamic_shapes": (*axes, cached)} if dynamo else {"dynamic_axes": dict(zip(inputs, axes + cached))}
    torch.onnx.export(
        Step(model).eval(), example, folder / "model.onnx", dynamo=dynamo, verbose=False, **names, **sizes
    )


def _by_genai(repository, folder, precision):
    """The builder of ONNX Runtime's makers writes the fused operators that it runs fastest."""
    builder = Path(find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
    command = [sys.executable, builder, "-i", _downloaded(repository), "-o", folder, "-p", precision, "-e", "cpu"]
    command += ["-c", folder / "cache", "--extra_options", "prune_lm_head=true"]
    subprocess.run(command, check=True, capture_output=True)


DECODERS = {
    "smollm2": partial(_by_pytorch, SMOLLM2, dynamo=True),
    "smollm2_fused": partial(_by_genai, SMOLLM2, precision="fp32"),
    "smollm2_4bit": partial(_by_genai, SMOLLM2, precision="int4"),
    "distilgpt2": partial(_by_pytorch, DISTILGPT2, dynamo=True),
    "distilgpt2_torchscript": partial(_by_pytorch, DISTILGPT2, dynamo=False),
}


def fetch(name, folder):
    """The model's file, which is made unless the folder has it."""
    if not (own := Path(folder) / name).exists():
        own.parent.mkdir(parents=True, exist_ok=True)
        DECODERS[name](unfinished := Path(tempfile.mkdtemp(dir=folder)))
        unfinished.rename(own)
    return own / "model.onnx"


def write_gguf(path):
    """Write a model of SmolLM2's sizes for llama.cpp. It is only timed, so its weights are random."""
    import json

    import gguf
    import numpy as np
    from safetensors import safe_open

    source = _downloaded(SMOLLM2)
    config, writer = json.loads((source / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    settings = {
        writer.add_block_count: "num_hidden_layers",
        writer.add_context_length: "max_position_embeddings",
        writer.add_embedding_length: "hidden_size",
        writer.add_feed_forward_length: "intermediate_size",
        writer.add_head_count: "num_attention_heads",
        writer.add_head_count_kv: "num_key_value_heads",
        writer.add_layer_norm_rms_eps: "rms_norm_eps",
        writer.add_vocab_size: "vocab_size",
    }
    for add, key in settings.items():
        add(config[key])
    writer.add_tokenizer_model("none")
    names, rng = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), np.random.default_rng(0)
    with safe_open(source / "model.safetensors", "numpy") as weights:
        for name in weights.keys():  # noqa: SIM118
            random = rng.standard_normal(weights.get_slice(name).get_shape(), np.float32) / 50
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), random)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
