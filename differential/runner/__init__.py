"""The processes that run an SGLang, and finding that SGLang."""
