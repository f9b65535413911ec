"""A compiled model: its plan, the native loop that runs it, and its file.

A process that only loads and calls a model should start quickly, so these modules import the compiler's parts, and
LLVM, only where they need them.
"""
