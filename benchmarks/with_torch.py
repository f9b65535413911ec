"""PyTorch's calls for each workload. Images stay channels last, which is what oneDNN runs fastest.

`plain` is the call that a user would write, on any device. `packed` is the one that PyTorch's compiler makes for a
frozen model on the CPU: oneDNN with the weights packed ahead and the activation fused. Each takes the inputs as
tensors, and returns the call to time and a function that brings its result to the workload's layout.
"""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.with_numpy import blur

ONEDNN = torch.ops.mkldnn


def _same(result):
    return result


def _last(result):
    return result.movedim(1, -1)


def _operands(workload, x, w, sizes):
    """A convolution's data and weights in PyTorch's order, its groups, and the way back."""
    match workload:
        case "C2D_NCHW":
            return x, w, 1, _same
        case "DEP":
            return x.movedim(-1, 1), w.permute(3, 0, 1, 2).contiguous(), sizes["c"], _last
        case "CAP":  # With one image, the rows of a capsule are a batch, and its columns join the channels.
            x, w = x[0].permute(2, 0, 1, 3, 4).flatten(3).contiguous(), w.transpose(3, 4).flatten(4).flatten(2, 3)
            x, w, _, _ = _operands("C2D", x, w, sizes)
            return x, w, 1, lambda y: _last(y).unflatten(3, (sizes["capsule"], -1)).permute(1, 2, 0, 3, 4)
        case "T2D":
            return x.movedim(-1, 1), w.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last), 1, _last
    return x.movedim(-1, 1), w.movedim(-1, 0).contiguous().movedim(-1, 1), sizes.get("groups", 1), _last


def convolution(workload, sizes, x, w, *norm):
    """The data, the weights, the bias that a batch norm folds into or None, the groups, and the way back."""
    bias = None
    if norm:
        bias, offset, scale = norm
        w, bias = w * scale, bias * scale + offset
    x, w, groups, back = _operands(workload, x, w, sizes)
    return x, w, bias, groups, back


def plain(workload, sizes, *inputs):
    first = inputs[0]
    match workload:
        case "GMM":
            return partial(torch.matmul, first[0], inputs[1][0]), _same
        case "GEMV":
            return partial(torch.mv, *inputs), _same
        case "TBG":
            return partial(torch.matmul, first.permute(0, 2, 1, 3), inputs[1].permute(0, 2, 3, 1)), _same
        case "NRM":
            return partial(torch.linalg.vector_norm, first), _same
        case "SFM":
            return partial(torch.softmax, first, 1), _same
        case "LNORM":
            return partial(F.layer_norm, first, first.shape[1:], *inputs[1:]), _same
        case "ATT":
            return partial(F.scaled_dot_product_attention, *inputs, is_causal=True), _same
        case "DENSE":
            return lambda: F.gelu(F.linear(*inputs)), _same
        case "POOL":
            return partial(
                F.max_pool2d, first.movedim(-1, 1), sizes["kernel"], sizes["stride"], sizes["padding"]
            ), _last
        case "STENCIL":
            return partial(blur, first), _same
    x, w, bias, groups, back = convolution(workload, sizes, *inputs)
    if workload == "T2D":
        return partial(F.conv_transpose2d, x, w, None, sizes["stride"], sizes["padding"]), back
    convolve, w = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[w.ndim], w.contiguous() if w.ndim == 3 else w
    call = partial(convolve, x, w, bias, sizes["stride"], sizes["padding"], sizes.get("dilation", 1), groups)
    return call if bias is None else lambda: call().relu_(), back


def packed(workload, sizes, *inputs):
    if workload == "DENSE":
        x, w, bias = inputs
        w = ONEDNN._reorder_linear_weight(w, len(x))
        return partial(ONEDNN._linear_pointwise.default, x, w, bias, "gelu", [], "none"), _same
    x, w, bias, groups, back = convolution(workload, sizes, *inputs)
    steps = [[sizes.get(name, 1)] * (x.ndim - 2) for name in ("padding", "stride", "dilation")]
    if x.ndim == 3:  # an image of one row
        x, w, back = x.unsqueeze(2), w.unsqueeze(2), _last
        steps = [[row, *step] for row, step in zip((0, 1, 1), steps)]
    if workload == "T2D":
        steps.insert(1, [0, 0])
        pack, convolve = ONEDNN._reorder_convolution_transpose_weight, ONEDNN._convolution_transpose_pointwise
    else:
        pack, convolve = ONEDNN._reorder_convolution_weight, ONEDNN._convolution_pointwise
    w = pack(w, *steps, groups, x.shape)
    return partial(convolve.default, x, w, bias, *steps, groups, "none" if bias is None else "relu", [], ""), back
