"""`report`: one HTML file that shows a run, or compares several."""
