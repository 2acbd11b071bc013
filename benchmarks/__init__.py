"""Checks and times the kernels and whole models beside their peers. Run each module with `python -m`."""
