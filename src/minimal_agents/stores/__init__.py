"""Where logs, artifacts and memory are stored: SQLite or PostgreSQL."""
