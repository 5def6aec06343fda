"""Memory in a SQLite store, searched with FTS5."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from ...contracts.memory import Record
from ...search import TOKENIZER, any_of, indexed
from ..codec import decode_records, encode

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY, id TEXT UNIQUE, place TEXT,
       is_rule INTEGER, in_force_until REAL, record TEXT)""",
    "CREATE INDEX IF NOT EXISTS records_by_place ON records (place, is_rule)",
    f"""CREATE VIRTUAL TABLE IF NOT EXISTS record_terms
        USING fts5(terms, place, tokenize='{TOKENIZER}', detail=column)""",
)
_MATCHING = """SELECT id FROM record_terms JOIN records ON number = record_terms.rowid
    WHERE record_terms MATCH ? AND in_force_until > ? ORDER BY record_terms.rowid DESC LIMIT ?"""


class SQLiteRecords:
    def __init__(self, transaction: Callable[..., AbstractContextManager[sqlite3.Connection]]):
        self._transaction = transaction

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """The first write creates the tables, so that a store without memory needs no FTS5."""
        with self._transaction() as db:
            for statement in _SCHEMA:
                db.execute(statement)
            yield db

    def _read(self, query: str, values: Sequence[object]) -> list[str]:
        with self._transaction(write=False) as db:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'records'").fetchall():
                return []
            return [row for (row,) in db.execute(query, values)]

    def put(self, records: Sequence[Record]) -> None:
        with self._writing() as db:
            for record in records:
                _remove(db, record.id)
                row = (
                    record.id,
                    record.place,
                    record.is_rule,
                    record.in_force_until,
                    encode(record),
                )
                number = db.execute(
                    "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?)", row
                ).lastrowid
                db.execute(
                    "INSERT INTO record_terms (rowid, terms, place) VALUES (?, ?, ?)",
                    (number, indexed(record.content), _token(record.place)),
                )

    def get(self, ids: Sequence[str]) -> list[Record]:
        return self._select(f"id IN ({_marks(ids)})", ids)

    def delete(self, id: str) -> None:
        with self._writing() as db:
            _remove(db, id)
            db.execute("INSERT INTO record_terms (record_terms) VALUES ('optimize')")  # its words

    def every(self, places: Sequence[str]) -> list[Record]:
        return self._select(f"place IN ({_marks(places)})", places)

    def rules(self, places: Sequence[str], now: float, limit: int) -> list[Record]:
        where = f"place IN ({_marks(places)}) AND is_rule = 1 AND in_force_until > ?"
        return self._select(where, [*places, now], limit)

    def matching(
        self, groups: Sequence[Sequence[str]], places: Sequence[str], now: float, limit: int
    ) -> list[list[str]]:
        here = f"place: ({any_of([_token(place) for place in places])})"
        queries = (" AND ".join([here, *(f'terms: "{t}"' for t in group)]) for group in groups)
        return [self._read(_MATCHING, (query, now, limit)) for query in queries]

    def _select(self, where: str, values: Sequence[object], limit: int = -1) -> list[Record]:
        query = f"SELECT record FROM records WHERE {where} ORDER BY number DESC LIMIT ?"
        return decode_records(self._read(query, [*values, limit]))


def _remove(db: sqlite3.Connection, id: str) -> None:
    for (number,) in db.execute("SELECT number FROM records WHERE id = ?", (id,)).fetchall():
        db.execute("DELETE FROM records WHERE number = ?", (number,))
        db.execute("DELETE FROM record_terms WHERE rowid = ?", (number,))


def _token(place: str) -> str:
    """Hash a place into one search term, so that the index skips other places' records."""
    return str(int(hashlib.sha256(place.encode()).hexdigest()[:24], 16))


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
