"""Claims a run folder, records in it, resumes from it and rolls it back."""
