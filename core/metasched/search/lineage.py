"""Candidates as a family tree, in which the earlier a decision, the larger the branch.

A block's first decisions, such as its register tile, shape all its later ones. A search that only
follows its cost model soon spends every trial on the twigs of one branch.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from metasched.language.distributions import Value
from metasched.language.sampler import Decision
from metasched.language.trial import Candidate

_FAMILY_DEPTH = 2
_TRUNKS = 3


def by_block(candidate: Candidate) -> dict[str, list[Decision]]:
    """The decisions that had a choice, in the order in which they were made."""
    blocks = defaultdict(list)
    for decision in candidate.decisions:
        if decision.choices > 1:
            blocks[decision.site.partition("/")[0]].append(decision)
    return blocks


def nearest_moves(decisions: Iterable[Decision], most: int) -> list[tuple[str, int]]:
    """A site and a `Recipe.step` for each of the `most` likeliest neighbours of each decision."""
    return [(d.site, step) for d in decisions for step in range(min(d.choices - 1, most))]


def likeliest_moves(decisions: Iterable[Decision], count: int) -> list[tuple[str, int]]:
    """`count` of the `nearest_moves`. An early site, or one with many choices, gets more."""
    free = [decision for decision in decisions if decision.choices > 1]
    claims = {d.site: d.choices.bit_length() / math.sqrt(2 + n) for n, d in enumerate(free)}
    moves = nearest_moves(free, count)
    return sorted(moves, key=lambda move: (1 + move[1]) ** 2 / claims[move[0]])[:count]


def one_of_each_family(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Of those that agree in the first decisions of every block, only the first."""
    families: dict[frozenset[tuple[str, tuple[Value, ...]]], Candidate] = {}
    for candidate in candidates:
        firsts = (
            (block, tuple(decision.value for decision in decisions[:_FAMILY_DEPTH]))
            for block, decisions in by_block(candidate).items()
        )
        families.setdefault(frozenset(firsts), candidate)
    return list(families.values())


def trunk(candidate: Candidate) -> tuple[str, Value] | None:
    """Its very first choice, such as whether to fuse. The sites that follow depend on it."""
    return next(((d.site, d.value) for d in candidate.decisions if d.choices > 1), None)


def across_trunks(ranked: Sequence[Candidate]) -> list[Candidate]:
    """The same, but with the best of the next few trunks just behind the best of all.

    A trunk with many sites starts out behind, and would never be improved enough to show its worth.
    """
    leaders = {trunk(candidate): candidate for candidate in reversed(ranked)}
    first = [candidate for candidate in ranked if leaders[trunk(candidate)] is candidate][:_TRUNKS]
    return first + [candidate for candidate in ranked if candidate not in first]
