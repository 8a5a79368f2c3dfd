"""Reading what SGLang did and holds, as plain data."""
