"""Elementary and special functions, written as formulas."""
