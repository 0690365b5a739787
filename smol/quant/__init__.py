"""Conversion and the encoders."""
