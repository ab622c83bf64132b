"""Puts patches/ into the installed vLLM and takes them out. Imports neither vLLM nor torch."""
