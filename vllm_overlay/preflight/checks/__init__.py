"""A check takes a Situation and yields Findings. It stays silent on what is unknown."""
