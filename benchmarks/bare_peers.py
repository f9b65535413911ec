"""Library calls for the generated products and convolutions. They leave out the epilogue, which favours the library."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import with_torch
from sketchtune.analysis import stage
from sketchtune.analysis.constants import layout_free
from sketchtune.ir.stmt import definitions
from sketchtune.space import patterns


def library_calls(func, arrays):
    """The ways to call a library on the first two arrays. There are none for other families of programs."""
    family = FAMILIES.get(func.name)
    if not family:
        return []
    (reduction,) = filter(stage.is_reduction, definitions(func.root.body))
    terms = {axis.var for axis in reduction.axes if axis.reduce}
    return family(func, patterns.inputs(reduction), terms, *arrays[:2])


def _product(func, reads, terms, a, b):
    def with_terms_last(array, buffer):
        (read,) = (read for read in reads if read.buffer is buffer)
        return array if read.indices[-1].vars <= terms else array.swapaxes(-1, -2)

    a, b = map(with_terms_last, (a, b), func.buffers)
    a, b = a[..., None, :] if func.name == "matvec" else a, b.swapaxes(-1, -2)
    return [partial(np.matmul, a, b), partial(torch.matmul, torch.from_numpy(a), torch.from_numpy(b))]


def _convolution(func, reads, terms, image, weight):
    pixel, tap = sorted(reads, key=lambda read: read.buffer is func.buffers[1])
    x, w = torch.from_numpy(image), torch.from_numpy(weight)
    channels_last = not tap.indices[-1].vars <= terms
    dim = -2 if channels_last else -1
    steps = {var in terms: pixel.indices[dim].coefficient(var) for var in pixel.indices[dim].vars}
    sizes = {
        "stride": steps.get(False, 1),
        "padding": (pixel.buffer.shape[dim] - image.shape[dim]) // 2,
        "dilation": steps.get(True, 1),
        "groups": x.shape[-1] // w.shape[-2] if channels_last else x.shape[1] // w.shape[1],
    }
    if not channels_last:
        return [partial({3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[w.ndim], x, w, None, *sizes.values())]
    may_pack = func.buffers[1] in layout_free(func) and w.dtype == torch.float32
    return [form("C2D", sizes, x, w)[0] for form in (with_torch.plain, *[with_torch.packed] * may_pack)]


FAMILIES = dict.fromkeys(["matmul", "thin_matmul", "batched_matmul", "matvec"], _product)
FAMILIES |= dict.fromkeys(["convolution", "grouped_convolution"], _convolution)
