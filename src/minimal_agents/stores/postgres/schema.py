"""The tables of a PostgreSQL store, and the migrations that create and upgrade them."""

from ..codec import FORMAT_VERSION
from ..errors import check_format
from ..nonblocking import Deadline
from .pool import Pool

_MIGRATION_SECONDS = 60  # it builds indexes

# The statements that lead to each format from the one before. A process of an older release may
# still have the store open, so a migration only adds.
_MIGRATIONS = {
    1: """
    CREATE TABLE minimal_agents.sessions (id text PRIMARY KEY, writer bigint,
        lease timestamptz, seq bigint NOT NULL DEFAULT 0, status text NOT NULL DEFAULT '',
        title text, updated float8 NOT NULL DEFAULT 0);
    CREATE INDEX sessions_by_writer ON minimal_agents.sessions (writer);
    CREATE TABLE minimal_agents.events (
        session text REFERENCES minimal_agents.sessions ON DELETE CASCADE,
        seq bigint, event text, PRIMARY KEY (session, seq));
    CREATE TABLE minimal_agents.artifacts (
        session text, name bytea, text bytea, PRIMARY KEY (session, name));
    CREATE TABLE minimal_agents.records (number bigserial, id text PRIMARY KEY,
        place text, is_rule boolean, in_force_until float8, record text, terms tsvector);
    CREATE INDEX records_by_place ON minimal_agents.records (place, is_rule);
    CREATE INDEX records_by_terms ON minimal_agents.records USING gin (terms);""",
    # An older release would take our leases, since it looks for an advisory lock that we do not
    # hold. It changes the writer without the token, which the constraint refuses.
    2: """
    ALTER TABLE minimal_agents.sessions ADD token text COLLATE "C",
        ADD CONSTRAINT leased_by_a_newer_release CHECK (starts_with(token, writer::text || ':'));
    CREATE INDEX sessions_by_time ON minimal_agents.sessions (updated);
    CREATE INDEX sessions_by_status ON minimal_agents.sessions (status, updated);
    CREATE TABLE minimal_agents.checkpoints (
        session text PRIMARY KEY REFERENCES minimal_agents.sessions ON DELETE CASCADE,
        data bytea NOT NULL);
    ALTER TABLE minimal_agents.sessions ADD metadata text, ADD tags text[] NOT NULL DEFAULT '{}';
    CREATE TABLE minimal_agents.inbox (number bigserial, session text, key bytea, agent bytea,
        due float8, entry text, PRIMARY KEY (session, key));
    CREATE INDEX inbox_by_time ON minimal_agents.inbox (agent, due) WHERE due IS NOT NULL;""",
}
_STEPS = "".join(
    f"""IF (SELECT version FROM minimal_agents.format) < {version} THEN {statements}
    UPDATE minimal_agents.format SET version = {version}; END IF;"""
    for version, statements in _MIGRATIONS.items()
)
# `CREATE SCHEMA IF NOT EXISTS` would need the right to create schemas even when this one exists.
_MIGRATE = f"""DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('minimal_agents'));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'minimal_agents') THEN
        CREATE SCHEMA minimal_agents;
    END IF;
    CREATE TABLE IF NOT EXISTS minimal_agents.format AS SELECT 0 AS version;
    {_STEPS}
END $$"""


def migrate(pool: Pool) -> None:
    """Bring the store to the current format, in one transaction. Refuse a newer format."""
    deadline, version = Deadline(), 0
    if pool.run("SELECT to_regclass('minimal_agents.format')", deadline)[0][0]:
        version = pool.run("SELECT version FROM minimal_agents.format", deadline)[0][0]
    check_format(version, pool.where)
    if version < FORMAT_VERSION:
        pool.run(_MIGRATE, Deadline(_MIGRATION_SECONDS))
