from cupy._array import mirror
from scipy import special

gammaln = mirror(special.gammaln)
