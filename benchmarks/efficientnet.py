"""EfficientNet-B0 in PyTorch, under timm's names."""

from collections import OrderedDict

from torch import nn

from benchmarks.resnet import CLASSES

STEM, HEAD = 32, 1280  # channels
# The expansion, channels, window, first stride and number of the blocks of each stage.
STAGES = (
    (1, 16, 3, 1, 1),
    (6, 24, 3, 2, 2),
    (6, 40, 5, 2, 2),
    (6, 80, 3, 2, 3),
    (6, 112, 5, 1, 3),
    (6, 192, 5, 2, 4),
    (6, 320, 3, 1, 1),
)


def _convolution(name, number, before, after, window=1, stride=1, groups=1, activated=True):
    convolution = nn.Conv2d(before, after, window, stride, window // 2, groups=groups, bias=False)
    activation = nn.SiLU() if activated else nn.Identity()
    return {name: convolution, f"bn{number}": nn.BatchNorm2d(after), f"act{number}": activation}


class SqueezeExcite(nn.Module):
    def __init__(self, channels, squeezed):
        super().__init__()
        self.conv_reduce, self.conv_expand = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)

    def forward(self, x):
        squeezed = nn.functional.silu(self.conv_reduce(nn.functional.adaptive_avg_pool2d(x, 1)))
        return x * self.conv_expand(squeezed).sigmoid()


class Block(nn.Sequential):
    def __init__(self, before, expansion, after, window, stride):
        inner, expands = before * expansion, expansion > 1
        layers = OrderedDict(_convolution("conv_pw", 1, before, inner) if expands else {})
        layers |= _convolution("conv_dw", 1 + expands, inner, inner, window, stride, groups=inner)
        layers["se"] = SqueezeExcite(inner, before // 4)
        layers |= _convolution("conv_pwl" if expands else "conv_pw", 2 + expands, inner, after, activated=False)
        super().__init__(layers)
        self.has_shortcut = before == after and stride == 1

    def forward(self, x):
        return super().forward(x) + x if self.has_shortcut else super().forward(x)


def efficientnet_b0():
    layers, channels = OrderedDict(_convolution("conv_stem", 1, 3, STEM, 3, 2), blocks=nn.Sequential()), STEM
    for expansion, after, window, first_stride, depth in STAGES:
        layers["blocks"].append(stage := nn.Sequential())
        for stride in [first_stride] + [1] * (depth - 1):
            stage.append(Block(channels, expansion, after, window, stride))
            channels = after
    layers |= _convolution("conv_head", 2, channels, HEAD)
    # The mean of the image is spelt as in the model of `transformers`: a window that is far larger than the image.
    layers |= {"pool": nn.AvgPool2d(HEAD, ceil_mode=True), "flatten": nn.Flatten()}
    layers["classifier"] = nn.Linear(HEAD, CLASSES)
    return nn.Sequential(layers)
