"""ResNets in PyTorch, under timm's names. timm itself needs a torchvision that was built for the same PyTorch."""

from collections import OrderedDict

from torch import nn

WIDTHS = 64, 128, 256, 512
CLASSES = 1000


class Block(nn.Module):
    """Convolutions, each given as (channels, window, stride), and a shortcut around them."""

    def __init__(self, before, convolutions, stride):
        super().__init__()
        self.depth, channels = len(convolutions), before
        for number, (after, window, step) in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", nn.Conv2d(channels, after, window, step, window // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(after))
            channels = after
        self.channels = channels
        resize = [nn.Conv2d(before, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)]
        self.downsample = nn.Sequential(*(resize if before != channels else []))

    def forward(self, x):
        y = x
        for number in range(1, self.depth + 1):
            y = self.get_submodule(f"conv{number}")(y.relu() if number > 1 else y)
            y = self.get_submodule(f"bn{number}")(y)
        return (y + self.downsample(x)).relu()


def _resnet(depths, convolutions):
    channels = WIDTHS[0]
    layers = OrderedDict(conv1=nn.Conv2d(3, channels, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(channels))
    layers |= {"act1": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for number, (width, depth) in enumerate(zip(WIDTHS, depths), 1):
        layers[f"layer{number}"] = blocks = nn.Sequential()
        for stride in [2 if number > 1 else 1] + [1] * (depth - 1):
            blocks.append(Block(channels, convolutions(width, stride), stride))
            channels = blocks[-1].channels
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(channels, CLASSES)}
    return nn.Sequential(layers)


def resnet18():
    return _resnet((2, 2, 2, 2), lambda width, stride: [(width, 3, stride), (width, 3, 1)])


def resnet50():
    return _resnet((3, 4, 6, 3), lambda width, stride: [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)])
