"""Loads published checkpoints with their weights still packed. All but `errors` need transformers."""
