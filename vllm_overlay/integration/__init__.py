"""What the patches call. The only package that imports vLLM."""
