"""Windows that slide over images of one to three dimensions: convolutions and pools."""

from typing import NamedTuple

from sketchtune import PrimFunc, te
from sketchtune.workloads.convolutions import padded_with
from training.draw import Draw, axis

RANKS = {1: 2, 2: 9, 3: 1}
SIDES = {1: (32, 4096), 2: (7, 160), 3: (7, 32)}  # by rank; no window below is larger than the least side
KERNELS = {1: 3, 2: 1, 3: 8, 5: 2, 7: 1}


class Layout(NamedTuple):
    """Where an image has its channels. The batch is always first."""

    channels_last: bool

    @property
    def channels(self) -> int:
        return -1 if self.channels_last else 1

    def join(self, batch, position, channel) -> tuple:
        return (batch, *position, channel) if self.channels_last else (batch, channel, *position)

    def split(self, indices) -> tuple:
        position = indices[1:-1] if self.channels_last else indices[2:]
        return indices[0], position, indices[self.channels]


class Window:
    """A new input image, and a window that slides over it."""

    def __init__(self, draw: Draw, channels: int, kernel: int, fill=0) -> None:
        rank = draw.weighted(RANKS)
        sides = [draw.count(*SIDES[rank])] * rank
        if draw.chance(0.25):
            sides[0] = draw.count(*SIDES[rank])
        self.layout = Layout(draw.chance(0.65))
        self.batch, self.stride = draw.weighted({1: 8, 2: 1, 4: 1, 8: 1}), draw.weighted({1: 7, 2: 3})
        self.dilation = 2 if kernel == 3 and self.stride == 1 and draw.chance(0.1) else 1
        self.shape = [kernel] * rank
        self.axes = [axis(kernel, f"r{dim}") for dim in range(rank)]
        self.image = draw.input(self.layout.join(self.batch, sides, channels), "image")
        span = (kernel - 1) * self.dilation + 1
        if span > 2 and draw.chance(0.8):
            sides = [side + span // 2 * 2 for side in sides]
            before = self.layout.join(0, [span // 2] * rank, 0)
            self.image = padded_with(fill, self.image, before, self.layout.join(self.batch, sides, channels), "padded")
        self.positions = [(side - span) // self.stride + 1 for side in sides]

    def slide(self, channels: int, element, name: str) -> te.Tensor:
        """The image of `element(pixel, channel)`, where `pixel(c)` is channel `c` of the input under the window."""

        def at(*indices):
            batch, position, channel = self.layout.split(indices)
            under = [i * self.stride + r * self.dilation for i, r in zip(position, self.axes)]
            return element(lambda c: self.image[self.layout.join(batch, under, c)], channel)

        return te.compute(self.layout.join(self.batch, self.positions, channels), at, name)


def _convolution(draw: Draw, name: str, groups: int, ci: int, co: int) -> PrimFunc:
    """`ci` and `co` are the channels of one group."""
    window = Window(draw, groups * ci, draw.weighted(KERNELS))

    def ordered(taps, c, o):
        return (*taps, c, o) if window.layout.channels_last else (o, c, *taps)

    weight, rc = draw.input(ordered(window.shape, ci, groups * co), "weight", constant=draw.chance(0.8)), axis(ci, "rc")

    def element(pixel, o):
        return te.sum(pixel(o // co * ci + rc) * weight[ordered(window.axes, rc, o)], [*window.axes, rc])

    return draw.program(name, draw.epilogue(window.slide(groups * co, element, "conv"), window.layout.channels))


def convolution(draw: Draw) -> PrimFunc:
    ci = draw.one_of(1, 3, 4) if draw.chance(0.12) else draw.size(8, 512)
    return _convolution(draw, "convolution", 1, ci, draw.size(8, 512))


def grouped_convolution(draw: Draw) -> PrimFunc:
    return _convolution(draw, "grouped_convolution", draw.one_of(2, 3, 4, 8, 32), draw.size(4, 64), draw.size(4, 64))


def depthwise_convolution(draw: Draw) -> PrimFunc:
    channels = draw.size(8, 1024)
    window = Window(draw, channels, draw.weighted({3: 6, 5: 3, 7: 1}))

    def ordered(taps, c):
        return (*taps, c) if window.layout.channels_last else (c, *taps)

    weight = draw.input(ordered(window.shape, channels), "weight", constant=draw.chance(0.7))
    conv = window.slide(
        channels, lambda pixel, c: te.sum(pixel(c) * weight[ordered(window.axes, c)], window.axes), "conv"
    )
    return draw.program("depthwise_convolution", draw.epilogue(conv, window.layout.channels))


def transposed_convolution(draw: Draw) -> PrimFunc:
    """Each input pixel adds a window to the output, `stride` pixels from its neighbour's."""
    rank, layout = draw.one_of(1, 2, 2), Layout(draw.chance(0.65))
    side, ci, co = draw.count(*{1: (16, 1024), 2: (4, 64)}[rank]), draw.size(8, 384), draw.size(8, 256)
    stride = draw.one_of(2, 2, 4) if rank == 1 else 2
    kernel = draw.one_of(stride, stride + 1, 2 * stride)
    image = draw.input(layout.join(1, [side] * rank, ci), "image")
    weight = draw.input((*[kernel] * rank, ci, co), "weight", constant=draw.chance(0.8))
    padded = padded_with(0, image, layout.join(0, [1] * rank, 0), layout.join(1, [side + 2] * rank, ci), "padded")
    taps, rc = [axis(kernel, f"r{dim}") for dim in range(rank)], axis(ci, "rc")

    def element(*indices):
        batch, position, o = layout.split(indices)
        spread = [i + kernel - 1 - r for i, r in zip(position, taps)]
        pixel = padded[layout.join(batch, [i // stride for i in spread], rc)]
        pixel = te.if_then_else(te.all(*(i % stride == 0 for i in spread)), pixel, 0)
        return te.sum(pixel * weight[*taps, rc, o], [*taps, rc])

    conv = te.compute(layout.join(1, [side * stride] * rank, co), element, "conv")
    return draw.program("transposed_convolution", draw.epilogue(conv, layout.channels))


def pool(draw: Draw) -> PrimFunc:
    channels, kernel = draw.size(3, 512), draw.weighted({2: 3, 3: 5, 5: 1})
    if draw.chance(0.6):
        window = Window(draw, channels, kernel, fill=-te.infinity(draw.dtype))
        return draw.program("pool", window.slide(channels, lambda pixel, c: te.max(pixel(c), window.axes), "top"))
    window = Window(draw, channels, kernel)
    total = window.slide(channels, lambda pixel, c: te.sum(pixel(c), window.axes), "total")
    return draw.program("pool", te.compute(total.shape, lambda *i: total[i] * kernel ** -len(window.axes), "mean"))
