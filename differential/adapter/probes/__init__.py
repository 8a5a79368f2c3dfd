"""Runs of SGLang's own code for the proofs. Each probe turns plain inputs into what it saw."""
