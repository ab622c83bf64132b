"""What will go wrong: checks that return Findings, and the memory fit. Imports neither torch nor vLLM."""
