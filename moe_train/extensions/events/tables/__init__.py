"""Reads tables as spreadsheets and programs save them, and sorts their events."""
