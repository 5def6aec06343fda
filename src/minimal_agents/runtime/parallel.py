"""Runs steps side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from .budget import Limit
from .journal import Suspended

T = TypeVar("T")


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Results in order. One job's failure or suspension lets its siblings finish first."""
    jobs = list(jobs)
    if len(jobs) == 1:
        return [await jobs[0]]
    outcomes = await asyncio.gather(*jobs, return_exceptions=True)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise foremost(errors)
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


def foremost(errors: Iterable[BaseException]) -> BaseException:
    """Of several reasons to stop, a question comes first: the others recur once it is answered."""
    leaves = [foremost(e.exceptions) if isinstance(e, BaseExceptionGroup) else e for e in errors]
    return min(leaves, key=lambda e: (not isinstance(e, Suspended), not isinstance(e, Limit)))
