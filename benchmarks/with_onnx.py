"""ONNX Runtime's call for each workload, with all its optimisations.

Images are channels first, the only layout that ONNX has, and are converted before the clock starts. Weights that
are constants of the graph are packed ahead.
"""

from functools import partial

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks.with_torch import convolution

OPSETS = {"": 23, "com.microsoft": 1}
IR_VERSION = 11  # the one that came with that opset


def _node(operator, inputs, output="y", **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


def _graph(workload, sizes, inputs):
    """The nodes, the inputs and the constants by name, and the way back to the workload's layout."""
    given, same = dict(zip("abc", inputs)), np.asarray
    match workload:
        case "GMM" | "GEMV":
            return [_node("MatMul", "a b")], given, {}, same
        case "TBG":
            turns = [_node("Transpose", "a", "p", perm=(0, 2, 1, 3)), _node("Transpose", "b", "q", perm=(0, 2, 3, 1))]
            return [*turns, _node("MatMul", "p q")], given, {}, same
        case "NRM":
            return [_node("ReduceL2", "a")], given, {}, same
        case "SFM":
            return [_node("Softmax", "a")], given, {}, same
        case "LNORM":
            return [_node("LayerNormalization", "a b c")], given, {}, same
        case "ATT":
            return [_node("Attention", "a b c", is_causal=1)], given, {}, same
        case "DENSE":
            nodes = [_node("MatMul", "a b", "p"), _node("BiasGelu", "p c", domain="com.microsoft")]
            return nodes, {"a": inputs[0]}, {"b": inputs[1].T, "c": inputs[2]}, same
        case "STENCIL":
            box = np.full((1, 1, 3, 3), 1 / 9, np.float32)
            return [_node("Conv", "a b")], {"a": inputs[0][None, None]}, {"b": box}, same
        case "POOL":
            window = {"kernel_shape": [sizes["kernel"]] * 2, **_steps(sizes, 2)}
            return [_node("MaxPool", "a", **window)], {"a": np.moveaxis(inputs[0], -1, 1)}, {}, _channels_last
    x, w, bias, groups, back = convolution(workload, sizes, *map(torch.from_numpy, inputs))
    if x.ndim == 3:  # as an image of one row, which its blocked layout serves too
        x, w, back = x.unsqueeze(2), w.unsqueeze(2), lambda y: y.movedim(1, -1)
        steps = {
            "strides": [1, sizes["stride"]],
            "pads": [0, sizes["padding"]] * 2,
            "dilations": [1, sizes["dilation"]],
        }
    else:
        steps = _steps(sizes, x.ndim - 2)
    operator = "ConvTranspose" if workload == "T2D" else "Conv"
    if bias is None:
        nodes, constants = [_node(operator, "a b", group=groups, **steps)], {"b": w.numpy()}
    else:
        nodes, constants = (
            [_node(operator, "a b c", "p", **steps), _node("Relu", "p")],
            {"b": w.numpy(), "c": bias.numpy()},
        )
    return nodes, {"a": x.numpy()}, constants, lambda y: back(torch.from_numpy(y))


def _steps(sizes, rank):
    strides, dilations = [sizes["stride"]] * rank, [sizes.get("dilation", 1)] * rank
    return {"strides": strides, "dilations": dilations, "pads": [sizes["padding"]] * 2 * rank}


def _channels_last(image):
    return np.moveaxis(image, 1, -1)


def session(workload, sizes, inputs, threads, packs):
    """The call to time, and a function that brings its result to the workload's layout."""
    nodes, fed, constants, back = _graph(workload, sizes, inputs)
    if not packs:
        fed, constants = fed | constants, {}
    return call_of(nodes, fed, constants, threads), lambda outputs: back(outputs[0])


def call_of(nodes, fed, constants, threads):
    """A call that runs the nodes on the `fed` arrays, and returns a list with their output `y`."""
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in fed.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.ascontiguousarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    loaded = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    feed = {name: np.ascontiguousarray(array) for name, array in fed.items()}
    return partial(loaded.run, ["y"], feed)
