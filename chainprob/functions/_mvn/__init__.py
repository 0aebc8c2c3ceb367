"""The log densities of dense and low-rank multivariate normals."""
