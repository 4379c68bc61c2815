"""Tables with one row for each event."""
