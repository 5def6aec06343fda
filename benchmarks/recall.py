"""Milliseconds to search 100,000 memory records in a SQLite file.

python benchmarks/recall.py
"""

import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

from minimal_agents.memory import Memory

RECORDS, QUERIES = 100_000, 200


def sentences(words, gap, rng):
    """Word frequencies follow Zipf's law, so the commonest word is in most records."""
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    while True:
        yield gap.join(rng.choices(words, cum_weights=weights, k=12))


def main():
    rng = random.Random(0)
    characters = [chr(0x4E00 + number) for number in range(3000)]
    languages = {
        "spaced": sentences([f"word{number}" for number in range(20_000)], " ", rng),
        "Chinese": sentences(["".join(rng.sample(characters, 2)) for _ in range(20_000)], "", rng),
    }
    with tempfile.TemporaryDirectory() as folder:
        memory = Memory(Path(folder) / "store.db")
        texts = {name: list(itertools.islice(s, RECORDS // 2)) for name, s in languages.items()}
        mixed = itertools.chain.from_iterable(zip(*texts.values(), strict=True))
        memory._records.put([memory._draft(t, "agent_summary", "project", None, "") for t in mixed])
        for name, stored in texts.items():
            times, found = [], 0
            for text in rng.sample(stored, QUERIES):
                began = time.perf_counter()
                records = memory.search(text[: len(text) // 2])
                times.append((time.perf_counter() - began) * 1000)
                found += any(record.content == text for record in records)
            print(
                f"{name}: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms; "
                f"half a record finds it in the top 5 in {found} of {QUERIES} queries"
            )


if __name__ == "__main__":
    main()
