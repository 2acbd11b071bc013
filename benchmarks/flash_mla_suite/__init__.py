"""Holds `latentc.compat.flash_mla` to the test suite of FlashMLA (github.com/deepseek-ai/FlashMLA).

The cases, the recipes for their inputs and the error bounds are that suite's, from two generations of it.
Sparse decoding follows commit 2b66310 for DeepSeek-V3.2 and V4, and a123d0b for V4.1. Dense decoding and the prefill
follow 520fec6, 4c3d231 and 9a7d253.
"""
