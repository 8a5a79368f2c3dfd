"""What no sensible design breaks on purpose. A finding here is a `contract`, and cannot be accepted."""
