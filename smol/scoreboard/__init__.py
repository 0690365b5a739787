"""Measuring, records and tables."""
