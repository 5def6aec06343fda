"""Tools for databases, CSV files, summaries and arithmetic."""
