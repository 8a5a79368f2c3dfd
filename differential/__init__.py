"""Cases, their generator, and the runner that steps SGLang's cores beside the spec."""
