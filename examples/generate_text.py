"""Answer a question with SmolLM2-135M-Instruct, one token after another, with its cache as the model's state.

    pip install onnx onnx-ir onnxruntime-genai tokenizers torch transformers
    python generate_text.py "Why is the sky blue?"

The first run downloads, exports and compiles the model, into the folder `smollm2`. Later runs only load it.
"""

import json
import subprocess
import sys
import time
import warnings
from importlib.util import find_spec
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

import sketchtune

FOLDER = Path("smollm2")
CAPACITY, LONGEST_CALL, LONGEST_ANSWER = 2048, 256, 200  # tokens
FOR_EXPORT = "onnx", "onnx_ir", "onnxruntime_genai", "tokenizers", "torch", "transformers"


def export(folder):
    """Write model.onnx with ONNX Runtime's builder. An export by PyTorch or Optimum would serve as well."""
    if missing := [name for name in FOR_EXPORT if not find_spec(name)]:
        sys.exit(f"the first run needs more packages: pip install {' '.join(missing)}")
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        source = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    builder = Path(find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
    command = [sys.executable, builder, "-i", source, "-o", folder, "-c", folder / "cache", "-p", "fp32", "-e", "cpu"]
    if (done := subprocess.run([*command, "--extra_options", "prune_lm_head=true"], capture_output=True)).returncode:
        sys.exit(f"the export failed:\n{done.stderr.decode()}")


def compiled(folder):
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    shapes = {
        "batch_size": 1,
        "kv_cache_dim": decoder["head_size"],
        "sequence_length": range(1, LONGEST_CALL + 1),
        "past_sequence_length": range(CAPACITY + 1),
        "total_sequence_length": "past_sequence_length + sequence_length",
    }
    caches = [f"{layer}.{kind}" for layer in range(decoder["num_hidden_layers"]) for kind in ("key", "value")]
    state = {f"past_key_values.{name}": f"present.{name}" for name in caches}
    warnings.filterwarnings("ignore", ".*no working record")  # Nothing is tuned here.
    return sketchtune.from_onnx(folder / "model.onnx", shapes, state=state).compile(database=None)


def generate(run, tokens):
    """Yield the likeliest next token, again and again. Each call gets only the tokens that the cache has not seen."""
    tokens, seen = list(tokens), 0
    while True:
        new = tokens[seen : seen + LONGEST_CALL]
        seen += len(new)
        logits = run(input_ids=np.array([new]), attention_mask=np.ones((1, seen), np.int64))["logits"]
        if seen == len(tokens):
            tokens.append(int(logits[0, -1].argmax()))
            yield tokens[-1]


def main(*words):
    if not (saved := FOLDER / "model.st").exists():
        print(f"Downloading, exporting and compiling into {FOLDER}, once.", file=sys.stderr)
        export(FOLDER)
        compiled(FOLDER).save(saved)
    from tokenizers import Tokenizer

    run, tokenizer = sketchtune.load(saved), Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    question = " ".join(words) or "Why is the sky blue?"
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    if len(prompt) > (most := CAPACITY - LONGEST_ANSWER):
        sys.exit(f"the question has {len(prompt)} tokens; shorten it to {most}")
    end, start = tokenizer.token_to_id("<|im_end|>"), time.perf_counter()
    answer = list(islice(takewhile(lambda token: token != end, generate(run.session(), prompt)), LONGEST_ANSWER))
    print(tokenizer.decode(answer))
    print(f"\n{len(answer)} tokens, at {len(answer) / (time.perf_counter() - start):.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
