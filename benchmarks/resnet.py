"""ResNet-18 in PyTorch, under timm's names. timm itself needs a torchvision that was built for the same PyTorch."""

from collections import OrderedDict

from torch import nn

WIDTHS = 64, 128, 256, 512
CLASSES = 1000


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shrink = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)] if stride > 1 else []
        self.downsample = nn.Sequential(*shrink)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    layers = OrderedDict(conv1=nn.Conv2d(3, WIDTHS[0], 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(WIDTHS[0]))
    layers |= {"act1": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for number, (before, after) in enumerate(zip((WIDTHS[0], *WIDTHS), WIDTHS), 1):
        layers[f"layer{number}"] = nn.Sequential(Block(before, after), Block(after, after))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(WIDTHS[-1], CLASSES)}
    return nn.Sequential(layers)
