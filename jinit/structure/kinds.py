"""The words for what a layer is, and for what it does in its model."""

from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["dense", "conv", "embedding", "norm", "scale", "bias", "slope", "table"]
Role: TypeAlias = Literal[
    "query",
    "key",
    "value",
    "attention_output",
    "feed_forward",
    "recurrent",
    "router",
    "shortcut",
    "adapter",
    "head",
    "position",
    "relative_position",
    "token",
]
AdapterSide: TypeAlias = Literal["down", "up"]

KERNELS: tuple[Kind, ...] = ("dense", "conv")
MAIN_KINDS: tuple[Kind, ...] = (*KERNELS, "embedding", "norm", "scale")
"""The layers that have an output of their own. The others only adjust one."""
