"""Translations of ATen's operators to the library's.

A translation takes an `Emitter`, and then the operator's arguments with a `Term` for each tensor. It returns a term for
each result, which is then converted to the dtype that PyTorch infers. It raises an `Error` for what it cannot take.
"""

from sketchtune.importers.torch.aten import elementwise, layers, movement, reductions, scatters
from sketchtune.importers.torch.aten.registry import TRANSLATIONS

__all__ = ["TRANSLATIONS", "elementwise", "layers", "movement", "reductions", "scatters"]
