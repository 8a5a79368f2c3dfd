"""What a launch resolves to, and which layouts it builds."""
