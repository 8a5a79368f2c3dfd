"""How the adapter finds what it needs of SGLang after a module has moved, or a name has changed."""
