"""How a class declares parameters, and how its methods become kernels."""
