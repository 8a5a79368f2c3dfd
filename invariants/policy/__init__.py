"""What SGLang chooses to do, and could choose otherwise. A finding here is of the `spec` kind, and can be accepted."""
