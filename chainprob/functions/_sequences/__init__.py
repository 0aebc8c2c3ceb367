"""Recursions over time, and the nodes that differentiate them."""
