"""`predict`: each sequence's next values, or its embedding, as a table."""
