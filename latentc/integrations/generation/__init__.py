"""`latentc.optimize`: transformers' own `generate`, on paged memory, compiled layers and captured steps."""
