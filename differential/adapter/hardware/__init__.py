"""Stand-ins for a GPU, a clock and a second rank."""
