"""What groups of families share."""
