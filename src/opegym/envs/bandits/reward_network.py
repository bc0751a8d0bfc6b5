"""The random network that gives LatentTopic's mean rewards."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opegym.core.compute import Array, blocks, compiled
from opegym.core.softmax import aligned32

HIDDEN = 64  # ReLU units
OUTPUT_SCALE = 3  # the output weights' norm; rewards then spread by about 1.3 within a context
TILE = 128  # actions whose inputs to the hidden units are stored together, and fill the L1 cache
CONTEXTS = 16  # contexts that share one read of a tile


class RewardNetwork:
    """output . relu(W [context, embedding, hidden noise]), in 32 bits. The actions' part is computed once."""

    def __init__(
        self,
        context_size: int,
        embeddings: Array,
        noise_size: int,
        weights: np.random.Generator,
        noise: np.random.Generator,
    ) -> None:
        self.n_actions = len(embeddings)
        fan_in = context_size + embeddings.shape[1] + noise_size
        self.output = weights.normal(0, OUTPUT_SCALE / np.sqrt(HIDDEN), HIDDEN).astype(np.float32)
        first = weights.normal(0, 1 / np.sqrt(fan_in), (fan_in, HIDDEN))
        self.of_context = first[:context_size].astype(np.float32)
        self.tiles = aligned32(-(-self.n_actions // TILE) * HIDDEN * TILE).reshape(-1, HIDDEN, TILE)
        for tile, start in zip(self.tiles, range(0, self.n_actions, TILE), strict=True):
            visible = embeddings[start : start + TILE]
            inputs = np.hstack([visible, noise.standard_normal((len(visible), noise_size))])
            tile[:, : len(visible)] = (inputs @ first[context_size:]).T

    def table(self, contexts: Array) -> Array:
        """The outputs as contexts x actions."""
        return self._outputs(contexts, self.tiles, self.n_actions)

    def at(self, contexts: Array, action: Array) -> Array:
        """The output for one action in each context: its entry in the table of that action's tile."""
        result = np.empty(len(action), np.float32)
        tile, column = np.divmod(action, TILE)
        order = np.argsort(tile, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(tile[order])) + 1):
            for part in blocks(len(group), TILE):
                rows = group[part]
                table = self._outputs(contexts[rows], self.tiles[tile[rows[0]]][None], TILE)
                result[rows] = table[np.arange(len(rows)), column[rows]]
        return result

    def _outputs(self, contexts: Array, tiles: Array, width: int) -> Array:
        table = np.empty((len(contexts), width), np.float32)
        _fill.native(table, np.array(contexts, np.float32, order="C"), self.of_context, tiles, self.output)
        return table


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Have the processor start to read the cache line at an address. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(
            function, [builder.inttoptr(args[0], pointer), flag(0), flag(2), flag(1)]
        )  # read, L2, data

    return types.void(types.int64), generate


@compiled(aligned32, reorder=True)
def _fill(table: Array, contexts: Array, of_context: Array, tiles: Array, output: Array) -> None:
    """Fill contexts x actions. As relu(c + a) = max(a, -c) + c, a unit costs a max and a multiply-add.

    Four contexts by four units stay in registers. The next tile is fetched bit by bit meanwhile, since a
    million actions fit in no cache. Unsigned indices let the loops vectorize.
    """
    index = np.uint64
    rows = len(contexts)
    minus_c = np.zeros((rows + 3, HIDDEN), np.float32)
    base = np.zeros(rows + 3, np.float32)
    for i in range(rows):
        for k in range(contexts.shape[1]):
            x = contexts[i, k]
            for h in range(HIDDEN):
                minus_c[i, h] -= x * of_context[k, h]
        for h in range(HIDDEN):
            base[i] -= output[h] * minus_c[i, h]
    total = aligned32(CONTEXTS * TILE)
    tile_bytes = 4 * HIDDEN * TILE
    for t in range(len(tiles)):
        ahead = np.int64(tiles.ctypes.data) + (t + 1) * tile_bytes
        for first in range(0, rows, CONTEXTS):
            count = min(CONTEXTS, rows - first)
            total[:] = 0
            for h in range(0, HIDDEN, 4):
                if h // 4 < count:  # and where this tile's results will go
                    results = np.int64(table.ctypes.data) + 4 * ((first + h // 4) * table.shape[1] + t * TILE)
                    for line in range(9):
                        _prefetch(results + 64 * line)
                weight = output[h], output[h + 1], output[h + 2], output[h + 3]
                for i in range(0, count, 4):
                    if first == 0:
                        for _ in range(8):
                            _prefetch(ahead)
                            ahead += 64
                    for a in range(TILE):
                        unit = tiles[t, h, a], tiles[t, h + 1, a], tiles[t, h + 2, a], tiles[t, h + 3, a]
                        for r in range(4):
                            partial = total[index((i + r) * TILE + a)]
                            for k in range(4):
                                floor = minus_c[index(first + i + r), index(h + k)]
                                partial += weight[k] * (unit[k] if unit[k] > floor else floor)
                            total[index((i + r) * TILE + a)] = partial
            for i in range(count):
                for a in range(min(TILE, table.shape[1] - t * TILE)):
                    table[first + i, index(t * TILE + a)] = total[index(i * TILE + a)] + base[first + i]
