"""Obligations that hold for every input. Only `solver` imports z3."""
