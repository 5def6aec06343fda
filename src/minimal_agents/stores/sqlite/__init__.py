"""The default store: one SQLite file, or a database in memory."""
