"""What is particular to transformers and its checkpoints. `compat` holds FlashMLA's interface."""
