"""`bench`: our layer and our step, timed in turns with their peers."""
