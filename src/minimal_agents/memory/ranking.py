"""Which records suit a query.

Ranking every match of a common word takes time in proportion to the store. So each term brings
only its newest matches, and counts for more the fewer it has.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

from ..search import query_terms

MATCHES_A_TERM = 100
_PAIRS = 6

Matching = Callable[[Sequence[Sequence[str]]], list[list[str]]]


def best(query: str, matching: Matching, limit: int) -> list[str]:
    """Ids, the best first, and among equals the newest."""
    terms = query_terms(query)
    found = matching([[term] for term in terms])
    common = [term for term, ids in zip(terms, found, strict=True) if len(ids) == MATCHES_A_TERM]
    if common:  # an older record that has several of the terms must not be missed
        present = [term for term, ids in zip(terms, found, strict=True) if ids]
        pairs = [pair for pair in pairwise(present) if not set(pair).isdisjoint(common)]
        found += matching([present, *pairs[:_PAIRS]])
    scores: dict[str, float] = defaultdict(float)
    for ids in found:
        for id in ids:
            scores[id] += math.log(1 + 2 * MATCHES_A_TERM / len(ids))
    return sorted(scores, key=scores.__getitem__, reverse=True)[:limit]
