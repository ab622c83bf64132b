"""What to do: pure functions from a Machine and the user's wishes to a Plan."""
