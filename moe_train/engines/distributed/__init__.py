"""The processes of a run, whatever its engine."""
