"""The rules of the tree on the device."""
