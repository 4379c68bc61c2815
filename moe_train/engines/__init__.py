"""Engines run forward, backward and the optimizer on one layout, behind one interface."""
