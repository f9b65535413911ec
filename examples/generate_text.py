"""Answer a question with SmolLM2-135M-Instruct, one token after another, with its cache as the model's state.

    pip install onnx onnx-ir onnxruntime-genai tokenizers torch transformers
    python generate_text.py "Why is the sky blue?"

The first run downloads, exports and compiles the model, into the folder `smollm2`. Later runs only load it.
"""

import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import sketchtune

FOLDER = Path("smollm2")
LAYERS, CAPACITY, LONGEST_CALL = 30, 2048, 256
LONGEST_ANSWER = 200  # tokens


def export():
    """Write model.onnx with ONNX Runtime's builder. An export by PyTorch or Optimum would serve as well."""
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        source = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    builder = Path(find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
    options = ["-i", source, "-o", FOLDER, "-c", FOLDER / "cache", "-p", "fp32", "-e", "cpu"]
    subprocess.run([sys.executable, builder, *options, "--extra_options", "prune_lm_head=true"], check=True)


def compiled():
    shapes = {
        "batch_size": 1,
        "kv_cache_dim": 64,
        "sequence_length": range(1, LONGEST_CALL + 1),
        "past_sequence_length": range(CAPACITY + 1),
        "total_sequence_length": "past_sequence_length + sequence_length",
    }
    caches = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
    state = {f"past_key_values.{name}": f"present.{name}" for name in caches}
    return sketchtune.from_onnx(FOLDER / "model.onnx", shapes, state=state).compile(database=None)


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


def main(question="Why is the sky blue?"):
    if not (saved := FOLDER / "model.st").exists():
        export()
        compiled().save(saved)
    run, tokenizer = sketchtune.load(saved), Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    answer, start = [], time.perf_counter()
    for token in generate(run.session(), prompt):
        answer.append(token)
        if token == tokenizer.token_to_id("<|im_end|>") or len(answer) == LONGEST_ANSWER:
            break
    print(tokenizer.decode(answer))
    print(f"\n{len(answer)} tokens, at {len(answer) / (time.perf_counter() - start):.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
