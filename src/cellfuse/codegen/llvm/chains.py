"""Matmuls that add to each other's results, as in `x @ W + h @ U`, need no barrier between them.

A worker takes the same columns of each, so it reads only the sums that it has written itself.
"""

from typing import NamedTuple

from ...passes.plan import FusedLoop, Matmul, Phase

Chain = tuple[Matmul, ...]  # each is the addend of the next


class ChainedPhase(NamedTuple):
    chains: list[Chain]
    fused_loops: tuple[FusedLoop, ...]


def chained(phases: list[Phase]) -> list[ChainedPhase]:
    """A phase joins the one before if each of its matmuls continues a chain there."""
    joined: list[ChainedPhase] = []
    for matmuls, fused_loops in phases:
        before = joined[-1].chains if joined and not joined[-1].fused_loops else []
        written = {matmul.result.buffer for chain in before for matmul in chain}
        sequels = {
            chain: matmul
            for chain in before
            for matmul in matmuls
            if _continues(chain[-1], matmul) and matmul.row.buffer not in written
        }
        if before and len(sequels) == len(matmuls):
            longer = [(*chain, sequels[chain]) if chain in sequels else chain for chain in before]
            joined[-1] = ChainedPhase(longer, fused_loops)
        else:
            joined.append(ChainedPhase([(matmul,) for matmul in matmuls], fused_loops))
    return joined


def _continues(first: Matmul, second: Matmul) -> bool:
    alike = first.columns == second.columns and first.weight.groups == second.weight.groups == 1
    return alike and second.addend == first.result
