"""Steps that kernels share, as Triton functions. Gluon kernels call them too."""
