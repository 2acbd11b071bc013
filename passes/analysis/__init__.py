"""What the passes know about a graph. Nothing here is a rewrite."""
