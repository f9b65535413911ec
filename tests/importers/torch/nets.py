"""Small networks of the two usual kinds."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS = 50


class Transformer(nn.Module):
    def __init__(self, width=16, heads=2, dropout=0.0):
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(600, width)
        self.qkv, self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.Linear(width, WORDS)
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.dropout(self.words(ids) + self.places(torch.arange(length)))
        q, k, v = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.out(self.norm(x + F.gelu(self.mix(attended))))


def conv_net():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, stride=2, groups=2), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    net[1].running_mean.normal_()
    net[1].running_var.uniform_(0.5, 2)
    return net
