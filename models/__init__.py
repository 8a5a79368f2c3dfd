"""The executable spec of the tree core. Standard library only."""
