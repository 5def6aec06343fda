"""Memory in a PostgreSQL store, searched with its own full-text index."""

from collections.abc import Sequence

from ...contracts.memory import Record
from ...search import indexed
from ..codec import decode_records, encode
from .pool import Pool

_PUT = """INSERT INTO minimal_agents.records (id, place, is_rule, in_force_until, record, terms)
    SELECT id, place, is_rule, until, record, to_tsvector('english', terms)
    FROM unnest(%(id)s::text[], %(place)s::text[], %(is_rule)s::boolean[], %(until)s::float8[],
        %(record)s::text[], %(terms)s::text[]) AS given (id, place, is_rule, until, record, terms)
    ON CONFLICT (id) DO UPDATE SET (number, place, is_rule, in_force_until, record) = (
        excluded.number, excluded.place, excluded.is_rule, excluded.in_force_until, excluded.record
    )"""
_MATCHING = """SELECT ARRAY(SELECT id FROM minimal_agents.records
        WHERE terms @@ plainto_tsquery('english', words)
            AND place = ANY(%(places)s) AND in_force_until > %(now)s
        ORDER BY number DESC LIMIT %(limit)s)
    FROM unnest(%(wanted)s::text[]) WITH ORDINALITY AS wanted (words, n) ORDER BY n"""


class PostgresRecords:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def put(self, records: Sequence[Record]) -> None:
        self._pool.run(
            _PUT,
            id=[record.id for record in records],
            place=[record.place for record in records],
            is_rule=[record.is_rule for record in records],
            until=[record.in_force_until for record in records],
            record=[encode(record) for record in records],
            terms=[indexed(record.content) for record in records],
        )

    def get(self, ids: Sequence[str]) -> list[Record]:
        return self._select("id = ANY(%(ids)s)", ids=[id for id in ids if "\0" not in id])

    def delete(self, id: str) -> None:
        self._pool.run("DELETE FROM minimal_agents.records WHERE id = %(id)s", id=id)

    def every(self, places: Sequence[str]) -> list[Record]:
        return self._select("place = ANY(%(places)s)", places=list(places))

    def rules(self, places: Sequence[str], now: float, limit: int) -> list[Record]:
        where = "place = ANY(%(places)s) AND is_rule AND in_force_until > %(now)s"
        return self._select(where, limit, places=list(places), now=now)

    def matching(
        self, groups: Sequence[Sequence[str]], places: Sequence[str], now: float, limit: int
    ) -> list[list[str]]:
        wanted = [" ".join(group) for group in groups]
        rows = self._pool.run(_MATCHING, places=list(places), now=now, limit=limit, wanted=wanted)
        return [ids for (ids,) in rows]

    def _select(self, where: str, limit: int | None = None, **values: object) -> list[Record]:
        query = (
            f"SELECT record FROM minimal_agents.records WHERE {where}"
            " ORDER BY number DESC LIMIT %(limit)s"
        )
        return decode_records(row for (row,) in self._pool.run(query, limit=limit, **values))
