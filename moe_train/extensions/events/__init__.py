"""Models of tables with one row for each event."""
