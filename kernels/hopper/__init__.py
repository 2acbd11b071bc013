"""Warp-specialised kernels in Gluon, for sm_90."""
