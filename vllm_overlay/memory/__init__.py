"""Host memory that a model takes: its files in the page cache, and its pinned weights. No vLLM."""
