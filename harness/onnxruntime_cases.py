"""Nodes that `onnx` cannot evaluate, with inputs. The tests keep what ONNX Runtime makes of them."""

from typing import NamedTuple

import numpy as np
import onnx

UNQUALIFIED = ("GRU", "LSTM", "RNN", "SimplifiedLayerNormalization")  # the others are of com.microsoft


class Case(NamedTuple):
    """One node. An input is an array, the shape of random floats, or None where it is left out."""

    operator: str
    inputs: list
    attributes: dict
    outputs: tuple

    def arrays(self):
        rng = np.random.default_rng(0)
        given = ((f"x{at}", x) for at, x in enumerate(self.inputs) if x is not None)
        return {name: rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for name, x in given}

    def model(self, shapes=None):
        """`shapes` replace those of some inputs, to give their sizes names."""
        helper, domain = onnx.helper, "" if self.operator in UNQUALIFIED else "com.microsoft"
        names = ["" if x is None else f"x{at}" for at, x in enumerate(self.inputs)]
        node = helper.make_node(self.operator, names, self.outputs, domain=domain, **self.attributes)
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), (shapes or {}).get(n, x.shape))
            for n, x in self.arrays().items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs if name]
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(helper.make_graph([node], "g", inputs, outputs), opset_imports=opsets, ir_version=10)


def case(operator, *inputs, outputs="y", **attributes):
    return Case(operator, list(inputs), attributes, tuple(name.strip("_") for name in outputs.split()))


def grouped(batch, past, length, *later, packed=False, depth=16, **attributes):
    new = [(batch, length, heads * depth) for heads in (4, 2, 2)]
    new = [(batch, length, 8 * depth), None, None] if packed else new
    cache, lengths = (batch, 2, past, depth), [np.int32([past + length - 1] * batch), np.array(past + length, "int32")]
    settings = {"outputs": "y keys values", "num_heads": 4, "kv_num_heads": 2} | attributes
    return case("GroupQueryAttention", *new, cache, cache, *lengths, *later, **settings)


def recurrent(operator, gates, *later, **attributes):
    """Four steps of three rows, in both directions."""
    inputs = (4, 3, 2), (2, gates * 5, 2), (2, gates * 5, 5), (2, gates * 10), np.int32([4, 0, 2]), (2, 3, 5), *later
    outputs = "y hidden memory" if later else "y hidden"
    return case(operator, *inputs, outputs=outputs, hidden_size=5, direction="bidirectional", **attributes)


TABLES = (12, 8), (12, 8)
QKV = (2, 3, 8), (2, 3, 8), (2, 3, 8)
CROSS = (2, 3, 8), (2, 5, 8), (2, 5, 12)
PROJECTED = (2, 3, 4), (4, 24), (24,)
FLAGS = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
IDS = np.int32([[3, 0, 4], [1, 1, 2]])
EMBEDDINGS = (5, 8), (6, 8), (2, 8), (8,), (8,)

CASES = {
    "grouped prompt": grouped(2, 0, 3, *TABLES, do_rotary=1),
    "grouped step": grouped(2, 3, 1, *TABLES, do_rotary=1),
    "grouped later prompt": grouped(1, 2, 3, *TABLES, do_rotary=1),
    "grouped packed": grouped(1, 2, 2, *TABLES, packed=True, do_rotary=1, rotary_interleaved=1, scale=0.1),
    "grouped partly rotated": grouped(1, 1, 1, *TABLES, depth=32, do_rotary=1),
    "grouped window": grouped(1, 3, 3, depth=8, local_window_size=2),
    "grouped cap and bias": grouped(1, 2, 2, None, None, None, (1, 1, 2, 4), depth=8, softcap=0.7),
    "grouped sinks": grouped(1, 2, 2, None, None, None, None, (4,), depth=8),
    "grouped smooth": grouped(1, 2, 2, depth=8, smooth_softmax=1),
    "grouped ids": grouped(1, 1, 2, *TABLES, np.int64([[7, 2]]), do_rotary=1),
    "grouped ids of a prompt": grouped(2, 0, 2, *TABLES, np.int64([[7, 2], [1, 5]]), do_rotary=1),
    "heads": case("MultiHeadAttention", *CROSS, (28,), FLAGS, (1, 2, 3, 5), num_heads=2),
    "heads with lengths": case("MultiHeadAttention", *CROSS, None, np.int32([2, 5]), num_heads=2, scale=0.3),
    "heads of an encoder": case("MultiHeadAttention", (2, 3, 8), (2, 2, 5, 4), (2, 2, 5, 4), (24,), num_heads=2),
    "heads with a cache": case(
        "MultiHeadAttention",
        *(*QKV, (24,), np.int32([[1, 1, 1, 0, 1], [1, 0, 1, 1, 1]]), None, (2, 2, 2, 4), (2, 2, 2, 4)),
        outputs="y keys values",
        num_heads=2,
        unidirectional=1,
    ),
    "projected": case("Attention", *PROJECTED, np.int32([3, 1]), num_heads=2),
    "projected with starts": case("Attention", *PROJECTED, np.int32([3, 2, 1, 0]), num_heads=2, mask_filter_value=-2.0),
    "projected unevenly": case(
        "Attention",
        *PROJECTED,
        np.int32([np.tri(3), np.eye(3)]),
        None,
        (2, 1, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 16],
    ),
    "projected with a cache": case(
        "Attention", *PROJECTED, FLAGS, (2, 2, 2, 2, 4), outputs="y present", num_heads=2, unidirectional=1
    ),
    "rotary": case("RotaryEmbedding", (2, 3, 32), np.int64(IDS), *TABLES),
    "rotary from an offset": case("RotaryEmbedding", (1, 2, 3, 16), np.int64([4]), *TABLES, interleaved=1),
    "rotary in part": case(
        "RotaryEmbedding", (2, 3, 16), np.int64(IDS), (5, 2), (5, 2), num_heads=2, rotary_embedding_dim=4
    ),
    "rms": case("SimplifiedLayerNormalization", (2, 3, 8), (8,), outputs="y factor", epsilon=0.1),
    "skip": case("SkipLayerNormalization", (2, 3, 8), (1, 3, 8), (8,), (8,), (8,), outputs="y _ _ sum"),
    "skip rms": case("SkipSimplifiedLayerNormalization", (2, 3, 8), (2, 3, 8), (8,), (8,), outputs="y _ _ sum"),
    "embed": case("EmbedLayerNormalization", IDS, IDS % 2, *EMBEDDINGS, FLAGS[:, 2:], outputs="y lengths sum"),
    "embed at positions": case(
        "EmbedLayerNormalization", IDS, None, (5, 8), (6, 8), None, (8,), (8,), None, IDS[:1], outputs="y lengths"
    ),
    "lstm": recurrent("LSTM", 4, (2, 3, 5), (2, 15)),
    "lstm clipped and coupled": recurrent("LSTM", 4, (2, 3, 5), clip=0.6, input_forget=1),
    "lstm with activations": recurrent(
        "LSTM",
        4,
        (2, 3, 5),
        activations=["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"],
        activation_alpha=[0.3, 0.1, 0.7, 0.5],
        activation_beta=[0.4, 0.8],
    ),
    "gru": recurrent("GRU", 3),
    "gru with a late reset": recurrent("GRU", 3, linear_before_reset=1, clip=1.5),
    "rnn": recurrent("RNN", 1, activations=["Relu", "Tanh"]),
    "gelu": case("Gelu", (2, 8)),
    "bias gelu": case("BiasGelu", (2, 8), (8,)),
    "fast gelu": case("FastGelu", (2, 8), (8,)),
    "quick gelu": case("QuickGelu", (2, 8)),
    "matmul": case("FusedMatMul", (4, 2, 3), (5, 2, 4), alpha=0.5, transA=1, transB=1, transBatchA=1, transBatchB=1),
    "transposed matmul": case("TransposeMatMul", (2, 3, 4), (5, 4), transB=1),
    "gemm": case("FusedGemm", (3, 4), (5, 4), (5,), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    "conv": case(
        "FusedConv",
        *((1, 2, 4, 4), (3, 2, 3, 3), (3,), (1, 3, 4, 4)),
        pads=[1] * 4,
        activation="Clip",
        activation_params=[-1.0, 3.0],
    ),
}
