"""Routers, balance losses and controllers: pure torch, with no engine and no I/O."""
