"""The directed driver: a case's operations as calls on SGLang's requests, admission and cache."""
