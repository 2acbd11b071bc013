"""Kernels in Triton, for any card from sm_80 and for the interpreter."""
