"""What the ops do across ranks."""
