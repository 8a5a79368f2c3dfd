"""What must always hold, one checker per concern. Checkers see plain data, never SGLang."""
