"""Expands `{a,b}`, for permission rules and for the globs of the file tools."""

import re

_MAX_CHOICES = 64
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def expand(pattern: str) -> list[str]:
    """Return one pattern for each choice. Raise `ValueError` if there are too many."""
    done, waiting = [], [pattern]
    for pattern in waiting:  # grows as it is read
        if found := _BRACES.search(pattern):
            start, end = pattern[: found.start()], pattern[found.end() :]
            waiting += [start + part.strip() + end for part in found[1].split(",")]
        else:
            done.append(pattern)
        if len(done) > _MAX_CHOICES or len(waiting) > 2 * _MAX_CHOICES:
            raise ValueError(f"The braces of a glob may give {_MAX_CHOICES} choices.")
    return done
