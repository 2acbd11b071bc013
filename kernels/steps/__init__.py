"""Steps that kernels share, as Triton functions. `source.generate` copies those that a kernel calls into it."""
