"""The files that users keep: cases and known findings."""
