"""What users see of a compilation: reports, dumps, explanations, misses and comparisons."""
