"""KL rules that belong to no one family."""
