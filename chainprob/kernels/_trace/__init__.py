"""A formula becomes a graph, its derivatives, and a program for a backend."""
