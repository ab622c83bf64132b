"""What is there: the GPUs, their wiring and the host. Never imports torch."""
