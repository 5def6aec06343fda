"""Memory in a PostgreSQL store, searched with its own full-text index."""

from collections.abc import Sequence

from ...contracts.memory import Record
from ...search import indexed
from ..codec import decode_records, encode
from .connection import Link

RECORDS_SCHEMA = """
    CREATE TABLE IF NOT EXISTS minimal_agents.records (number bigserial, id text PRIMARY KEY,
        place text, is_rule boolean, in_force_until float8, record text, terms tsvector);
    CREATE INDEX IF NOT EXISTS records_by_place ON minimal_agents.records (place, is_rule);
    CREATE INDEX IF NOT EXISTS records_by_terms ON minimal_agents.records USING gin (terms);"""
_PUT = """INSERT INTO minimal_agents.records (id, place, is_rule, in_force_until, record, terms)
    SELECT id, place, is_rule, until, record, to_tsvector('english', terms)
    FROM unnest(%s::text[], %s::text[], %s::boolean[], %s::float8[], %s::text[], %s::text[])
        AS given (id, place, is_rule, until, record, terms)
    ON CONFLICT (id) DO UPDATE SET (number, is_rule, in_force_until, record) =
        (excluded.number, excluded.is_rule, excluded.in_force_until, excluded.record)"""
_MATCHING = """SELECT ARRAY(SELECT id FROM minimal_agents.records
        WHERE terms @@ plainto_tsquery('english', words) AND place = ANY(%s) AND in_force_until > %s
        ORDER BY number DESC LIMIT %s)
    FROM unnest(%s::text[]) WITH ORDINALITY AS wanted (words, n) ORDER BY n"""


class PostgresRecords:
    def __init__(self, link: Link) -> None:
        self._link = link

    def put(self, records: Sequence[Record]) -> None:
        rows = [
            (r.id, r.place, r.is_rule, r.in_force_until, encode(r), indexed(r.content))
            for r in records
        ]
        self._link.run(_PUT, [list(column) for column in zip(*rows, strict=True)])

    def get(self, ids: Sequence[str]) -> list[Record]:
        return self._select("id = ANY(%s)", [[id for id in ids if "\0" not in id]])

    def delete(self, id: str) -> None:
        self._link.run("DELETE FROM minimal_agents.records WHERE id = %s", [id])

    def every(self, places: Sequence[str]) -> list[Record]:
        return self._select("place = ANY(%s)", [list(places)])

    def rules(self, places: Sequence[str], now: float, limit: int) -> list[Record]:
        where = "place = ANY(%s) AND is_rule AND in_force_until > %s"
        return self._select(where, [list(places), now], limit)

    def matching(
        self, groups: Sequence[Sequence[str]], places: Sequence[str], now: float, limit: int
    ) -> list[list[str]]:
        wanted = [" ".join(group) for group in groups]
        return [ids for (ids,) in self._link.run(_MATCHING, [list(places), now, limit, wanted])]

    def _select(self, where: str, values: list[object], limit: int | None = None) -> list[Record]:
        query = (
            f"SELECT record FROM minimal_agents.records WHERE {where} ORDER BY number DESC LIMIT %s"
        )
        return decode_records(row for (row,) in self._link.run(query, [*values, limit]))
