"""Invertible maps, with the log-determinants that a change of variables needs."""
