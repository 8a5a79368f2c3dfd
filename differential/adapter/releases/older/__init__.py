"""Releases from 0.5.19 on that predate the spec."""
