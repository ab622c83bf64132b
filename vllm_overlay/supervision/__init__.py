"""Sees a server hang or die, and leaves nothing of it behind. The standard library only."""
