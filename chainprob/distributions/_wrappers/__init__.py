"""What the distributions that are made of other distributions share."""
