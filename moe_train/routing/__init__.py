"""Routers, auxiliary losses and controllers: pure torch, with no engine and no I/O."""
