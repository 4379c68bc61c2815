"""Conversations as tokens, with the assistant's turns marked."""
