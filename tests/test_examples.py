import json
import subprocess
import sys
from importlib import import_module
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import sketchtune
from tests.models.graphs import save_model

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("schedule_by_hand", "split by 9: "),
        ("own_rule", "best of 16: "),
        ("own_cost_model", "saw 16 of 16 trials"),
        ("own_intrinsic", "with outer products: "),
        ("own_operator", "Conv on its record: "),
        ("stop_early", "stopped at "),
    ],
)
def test_an_example_runs_and_passes_its_own_check(name, expected, tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout and not list(tmp_path.iterdir())


def test_text_is_generated_from_a_prompt_in_pieces_as_without_a_cache(tmp_path, monkeypatch):
    """The decoder is one head of attention, with the signature that ONNX Runtime's builder gives it."""
    cache = "float[batch_size, 1, past_sequence_length, kv_cache_dim]"
    text = f"""g (int64[batch_size, sequence_length] input_ids, int64[batch_size, total_sequence_length] attention_mask,
                  {cache} "past_key_values.0.key", {cache} "past_key_values.0.value")
               => (logits, "present.0.key", "present.0.value") {{
        x = Gather(table, input_ids)
        seen = ReduceSum(attention_mask, one)  last = Sub(seen, one)  lasts = Cast <to = 6> (last)
        a, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
            (x, x, x, "past_key_values.0.key", "past_key_values.0.value", lasts, lasts)
        logits = MatMul(a, head)
    }}"""
    rng = np.random.default_rng(0)
    table, head = rng.standard_normal((32, 8), "float32") / 2, rng.standard_normal((8, 32), "float32")
    save_model(tmp_path, text, table=table, head=head, one=[1])
    config = {"model": {"decoder": {"head_size": 8, "num_hidden_layers": 1}}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(example := import_module("generate_text"), "LONGEST_CALL", 2)
    example.compiled(tmp_path).save(tmp_path / "model.st")

    tokens = [3, 1, 4, 15, 9]
    answer = list(islice(example.generate(sketchtune.load(tmp_path / "model.st"), tokens), 8))
    for _ in answer:
        x = table[tokens]
        tokens.append((np.exp(x @ x[-1] / np.sqrt(8)) @ x @ head).argmax())
    assert answer == tokens[5:] and len(set(answer)) > 1
