"""Stepping the cores beside the spec, and telling where they differ."""
