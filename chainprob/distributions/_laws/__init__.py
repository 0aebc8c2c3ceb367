"""One account of any distribution of scalars, its atoms and its density, for the wrappers."""
