class CannotCheck(Exception):
    """No verdict is possible. The message gives the cause and the next step."""
