"""Models: wire adapters, the embedded model and backends. They never run a tool."""
