"""How array work runs: compiled loops, blocks and threads, and results that are computed once and shared."""

from opegym.core.compute.arrays import Array, Index, codes, float_copy, frozen, reciprocal
from opegym.core.compute.loops import Loop, compiled
from opegym.core.compute.parallel import BLOCK, blocks, cores, map_blocks, threads
from opegym.core.compute.sharing import ReadOnlyMapping, SetOnce, cached, freeze, shared

__all__ = [
    "BLOCK",
    "Array",
    "Index",
    "Loop",
    "ReadOnlyMapping",
    "SetOnce",
    "blocks",
    "cached",
    "codes",
    "compiled",
    "cores",
    "float_copy",
    "freeze",
    "frozen",
    "map_blocks",
    "reciprocal",
    "shared",
    "threads",
]
