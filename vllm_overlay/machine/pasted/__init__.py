"""Reads a Machine from what people paste into bug reports."""
