"""Which of ATen's operators are replaced by simpler ones while a graph is traced.

They are those whose parts all have translations, so that an operator that PyTorch has to run anyway stays in one piece.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.utils._pytree import tree_leaves

from sketchtune.importers.torch.aten import TRANSLATIONS
from sketchtune.importers.torch.fused_layers import attention_backward, encoder_layer, multi_head_attention
from sketchtune.importers.torch.tensors import inverse, memory_order, why_unreadable

aten = torch.ops.aten

_BY_PYTORCH = """
    addcdiv addcmul addr affine_grid_generator alias_copy aminmax batch_norm_backward _batch_norm_no_update
    _batch_norm_with_update_functional binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu channel_shuffle count_nonzero deg2rad diag_embed diagonal_copy elu
    elu_backward _euclidean_dist expand_copy eye frac _fused_rms_norm _fused_rms_norm_backward gelu_backward glu
    glu_backward hardshrink hardsigmoid_backward hardswish_backward hardtanh_backward heaviside huber_loss
    huber_loss_backward isneginf isposinf leaky_relu_backward lerp linalg_vector_norm log_sigmoid_backward
    log_sigmoid_forward _log_softmax_backward_data logaddexp logit logit_backward mish mish_backward mse_loss
    mse_loss_backward nan_to_num nansum native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_functional native_dropout_backward native_group_norm_backward native_layer_norm_backward
    nll_loss2d_forward nll_loss_forward norm permute_copy pixel_shuffle pixel_unshuffle _prelu_kernel_backward rad2deg
    rot90 _safe_softmax select_backward sigmoid_backward silu_backward sinc slice_backward smooth_l1_loss
    smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward _softmax_backward_data softplus softplus_backward
    softshrink split squeeze_copy stack std std_mean t_copy tanh_backward threshold threshold_backward trace
    transpose_copy unbind unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    view_copy _weight_norm_interface xlogy
"""


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Draw the mask in the order of memory, as eager mode does. It reads nothing of `x`, so it splits no graph."""
    if train is False or not 0 < p < 1:
        return NotImplemented
    order = memory_order(torch.empty_like(x))
    mask = aten.bernoulli.p(torch.empty([x.shape[dim] for dim in order], dtype=torch.bool), 1 - p).permute(
        inverse(order)
    )
    return x * mask * (1 / (1 - p)), mask


def _nll_loss_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> Any:
    """Compare each class with the target, where PyTorch's decomposition scatters."""
    dim = min(x.ndim - 1, 1)
    along = [-1 if each == dim else 1 for each in range(x.ndim)]
    target = target.reshape([1 if each == dim else size for each, size in enumerate(x.shape)])
    gradient = gradient / total_weight if reduction == 1 else gradient  # which stands for the mean
    gradient = gradient.reshape(target.shape) if gradient.ndim else gradient
    is_target = (torch.arange(x.shape[dim]).view(along) == target) & (target != ignore_index)
    return torch.where(is_target, -gradient if weight is None else -gradient * weight.view(along), 0)


def _linspace(*arguments: Any, dtype: torch.dtype | None = None, **form: Any) -> Any:
    """For integers, eager mode truncates the ends before it steps, and PyTorch's decomposition does not."""
    is_float = dtype is None or dtype.is_floating_point
    return torch._refs.linspace(*arguments, dtype=dtype, **form) if is_float else NotImplemented


def _if_readable(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(decomposition)
    def decompose(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        return NotImplemented if any(map(why_unreadable, tensors)) else decomposition(*args, **kwargs)

    return decompose


_ALL: dict[Any, Callable[..., Any]] = get_decompositions([getattr(aten, name) for name in _BY_PYTORCH.split()]) | {
    aten.native_dropout.default: _dropout,
    **dict.fromkeys(get_decompositions([aten.linspace]), _linspace),
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: attention_backward,
    aten._native_multi_head_attention.default: multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
}
DECOMPOSITIONS = {operator: _if_readable(parts) for operator, parts in _ALL.items() if operator not in TRANSLATIONS}
