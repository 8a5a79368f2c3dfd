"""Making cases and mutants, and making a case smaller."""
