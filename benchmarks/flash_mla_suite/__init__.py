"""Holds `latentc.compat.flash_mla` to the test suite of FlashMLA (github.com/deepseek-ai/FlashMLA).

The cases, the recipes for their inputs and the error bounds are that suite's, at commit 2b66310 for dense decoding and
DeepSeek-V3.2 and V4, and at a123d0b, which keeps only DeepSeek-V4.1, for that model.
"""
