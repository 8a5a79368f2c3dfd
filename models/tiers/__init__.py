"""The rules of the host and storage tiers."""
