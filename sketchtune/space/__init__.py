"""The design space: rules make sketches, decisions make candidates, and post-processors make them ready to build."""

from sketchtune.space.generate import design_space
from sketchtune.space.registry import Rules, register_rule
from sketchtune.space.sketch import Rule, Sketch

__all__ = ["Rule", "Rules", "Sketch", "design_space", "register_rule"]
