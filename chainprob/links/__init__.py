"""Trainable distributions and normalising flows."""
