"""Checkpoint readers, architectures, tokenizers and chat templates."""
