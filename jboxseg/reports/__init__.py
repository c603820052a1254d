"""Pictures, charts, tables and self-contained HTML pages."""
