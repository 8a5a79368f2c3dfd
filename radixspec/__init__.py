"""An executable spec and differential tests for SGLang's Unified Radix Cache."""
