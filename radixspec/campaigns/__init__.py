"""What the commands share: running cases and proofs on a target, and gathering findings."""
