"""Executors, sampling, generation and chat."""
