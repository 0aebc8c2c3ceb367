"""What the catalogue offers, written down so that nothing can be lost or added unnoticed.

Which methods answer and which raise is in each family's row. Here is what a row cannot show.
"""

import re

PAIRED = {"tails": "cdf survival_function", "log_tails": "log_cdf log_survival_function"}


def _read(text):
    """Lines of ``keys: values`` as a set of every pair. An indented line continues the last."""
    pairs = set()
    for line in re.split(r"\n(?=\S)", text.strip()):
        keys, values = line.split(":")
        values = " ".join(PAIRED.get(value, value) for value in values.split())
        pairs |= {(key, value) for key in keys.split() for value in values.split()}
    return pairs


# The methods that each class, or shared base, defines in its own body. Were one deleted, a base's
# fallback would often give the same answers at ordinary parameters, and worse ones in the tails.
DEFINED = _read("""
AsymmetricLaplace: log_prob log_tails icdf mean mode stddev entropy
Bartlett: log_prob
Bernoulli: log_prob prob tails log_tails icdf mean mode variance stddev entropy enumerate_support
Beta: log_prob mean mode variance entropy
BetaBase: log_tails icdf
BetaBinomial: log_prob log_tails mean mode variance entropy
_BinaryConcrete: tails log_tails
Binomial: log_prob log_tails mean mode variance entropy
CAR: log_prob mean mode variance stddev covariance entropy
Categorical: log_prob tails log_tails icdf mean mode variance entropy enumerate_support
Cauchy: log_prob log_tails
Censored: sample_n
Centred: mean mode
ClassCounts: mean variance covariance
ClassWeights: log_p
Concentrations: alpha0
_Concrete: log_prob sample_and_log_prob
ContinuousBernoulli: log_prob log_tails icdf mean mode variance entropy
Counts: icdf
Delta: log_prob log_tails icdf mean mode stddev entropy
Dirichlet: log_prob mean mode variance covariance entropy
DirichletMultinomial: log_prob mean variance covariance entropy
DiscreteUniform: log_prob tails log_tails icdf mean mode variance entropy
Discretized: log_prob sample_n
Empirical: log_prob tails log_tails icdf crps mean mode variance stddev covariance entropy
Exponential: log_prob log_tails icdf mean mode stddev entropy
FiniteCounts: enumerate_support
FisherSnedecor: log_prob mean mode variance entropy
GammaBase: log_prob log_tails icdf mean mode stddev entropy
GaussianNoise: log_prob mean mode variance stddev covariance entropy covariance_matrix scale_tril
GaussianCopula: log_prob mean variance stddev entropy marginals
GaussianRandomWalk: num_steps
GeneralizedExtremeValue GeneralizedNormal: log_prob log_tails icdf mean mode stddev entropy
GeneralizedPareto: log_prob log_tails icdf mean mode stddev entropy
Geometric: log_prob log_tails icdf mean mode stddev entropy
Gompertz: log_prob log_tails icdf mean mode stddev entropy
HalfCauchy: log_prob log_tails icdf mean mode stddev entropy
HalfNormal: log_prob log_tails icdf mean mode stddev entropy
HiddenMarkovModel: log_prob mean variance emission filter smooth viterbi sample_posterior sample_n
Hypergeometric: log_prob log_tails mean mode variance entropy
Independent: log_prob prob tails log_tails icdf mean mode variance stddev covariance entropy
    log_interval_prob distribution reinterpreted_batch_ndims sample_n sample_and_log_prob
InverseGamma: log_prob log_tails icdf mean mode stddev entropy
InverseGaussian: log_prob log_tails icdf mode stddev entropy
InverseWishart: mean mode variance entropy
Isotropic: log_prob mean mode variance stddev covariance entropy
Kumaraswamy: log_prob log_tails icdf mean mode stddev entropy
LinearChainCRF: log_prob mode entropy log_partition marginals pairwise_marginals
LKJ LKJCholesky: log_prob mean variance stddev entropy
LinearGaussianSSM: log_prob mean mode variance entropy initial transition_noise observation_noise
    filter smooth predict innovations sample_posterior sample_n
LocationScale: log_prob log_tails icdf mean mode stddev entropy
LogLogistic: log_prob log_tails icdf mean mode stddev entropy
LogNormal: log_prob log_tails icdf mean mode stddev entropy
LogisticNormal: log_prob sample_and_log_prob
LogitRelaxedBernoulli: log_prob icdf mean mode variance stddev entropy
LowRankMultivariateNormal: log_prob variance covariance entropy covariance_matrix precision_matrix
    scale_tril
Masked: log_prob tails log_tails icdf mean mode variance stddev covariance entropy base sample_n
    log_interval_prob
MatrixNormal: log_prob variance covariance entropy
Mixture: components
MixtureBase: log_prob tails log_tails icdf mean variance covariance mixing responsibilities
    log_interval_prob posterior sample_n mode rsample
MixtureSameFamily: components
Multinomial: log_prob entropy
MultivariateNormal: log_prob variance covariance entropy d marginal condition
MultivariateStudentT: log_prob mean mode variance covariance entropy
NegativeBinomial: log_prob log_tails mean mode variance stddev entropy from_mean_dispersion
Normal: log_prob tails log_tails icdf mean mode variance stddev entropy
NormalEntries: median interval crps
OneHotCategorical: log_prob mode entropy enumerate_support
OverCorrelations: mode dim
Parametric: sample_n sample
Pareto: log_prob log_tails icdf mean mode stddev entropy
PlackettLuce: log_prob mode
Poisson: log_prob log_tails mean mode variance stddev entropy
RelaxedBernoulli: log_prob icdf sample_straight_through
RelaxedOneHotCategorical: sample_straight_through
Scalar: tails variance stddev
ScalarWrapper: log_prob tails log_tails icdf mean variance entropy base
ScoredByNoise: sample_and_log_prob
SequenceModel: num_steps forecast
Skellam: log_prob log_tails mean mode variance entropy
SkewNormal: log_prob log_tails icdf mean mode stddev entropy
StudentT: log_prob log_tails icdf mean mode stddev entropy
TanhNormal: log_prob tails log_tails icdf median mean variance stddev entropy
TransformedDistribution: log_prob tails log_tails icdf mean mode variance stddev entropy base
    transforms sample_n sample sample_and_log_prob
Triangular: log_prob log_tails icdf mean mode stddev entropy
Truncated: icdf sample_n
TruncatedNormal: log_prob log_tails icdf mean mode stddev entropy
Tweedie: log_prob log_tails icdf stddev entropy
Uniform: log_prob tails log_tails icdf mean mode stddev entropy
VonMises: log_prob log_tails icdf mean mode variance entropy
VonMisesFisher: log_prob mean mode variance stddev covariance entropy
Weibull: log_prob log_tails icdf mean mode stddev entropy
Wishart: mean mode variance entropy
ZeroGate: sample_n
ZeroSumNormal: size
Bernoulli Beta Cauchy Delta Exponential GammaBase GeneralizedPareto Gumbel HalfNormal Independent
    Laplace LogNormal Logistic Masked Normal Pareto Poisson StudentT TransformedDistribution Uniform
    Weibull: crps
Independent Masked: median
TransformedDistribution: log_interval_prob
""")

# The registered KL rules, from each class on the left to each on the right. Subclasses share them.
KL_RULES = {
    (name, name)
    for name in """
    Bernoulli Beta Binomial Categorical Cauchy ContinuousBernoulli Delta Dirichlet Exponential
    GammaBase Geometric Gumbel HalfCauchy HalfNormal InverseGamma InverseWishart LKJCholesky Laplace
    LogNormal LogisticNormal Masked MatrixNormal Multinomial Normal OneHotCategorical Pareto Poisson
    TanhNormal TransformedDistribution TruncatedNormal Uniform VonMises Weibull Wishart
    LinearChainCRF
    Empirical GaussianCopula LKJ VonMisesFisher ZeroSumNormal
    """.split()
} | _read("""
AsymmetricLaplace: AsymmetricLaplace Laplace Normal
Laplace Normal: AsymmetricLaplace
DiscreteUniform: DiscreteUniform
GeneralizedExtremeValue GeneralizedNormal SkewNormal: Normal
Gompertz: Exponential Gompertz Normal
GammaBase: InverseGaussian
InverseGaussian: Exponential GammaBase InverseGaussian Normal
LogLogistic: Exponential GammaBase LogNormal Normal
Triangular: Exponential Normal Triangular Uniform
Bernoulli: Poisson
Beta: ContinuousBernoulli Exponential GammaBase Normal Uniform
ContinuousBernoulli: Exponential Normal Uniform
Exponential: GammaBase Gumbel Normal
GammaBase: Exponential Gumbel Normal
Gumbel Laplace: Normal
Normal: Gumbel Laplace
Pareto: Exponential GammaBase Normal
Uniform: Beta ContinuousBernoulli Exponential GammaBase Gumbel Normal Pareto
CAR GaussianRandomWalk Independent LowRankMultivariateNormal MultivariateNormal:
    CAR GaussianRandomWalk Independent LowRankMultivariateNormal MultivariateNormal
Masked: Distribution
Distribution: Masked
""")

_GAMMAS = "Chisquare Exponential Gamma InverseGamma"
_POSITIVE = f"{_GAMMAS} FisherSnedecor HalfCauchy HalfNormal LogNormal Weibull"
_POSITIVE += " Gompertz InverseGaussian LogLogistic Tweedie"
_UNIT = "Beta ContinuousBernoulli Kumaraswamy RelaxedBernoulli"
_BOUNDED = f"{_UNIT} Delta TanhNormal Triangular Uniform"

# The pairs with no rule whose divergence is infinite, because their supports differ.
INFINITE_KL = _read(f"""
AsymmetricLaplace GeneralizedNormal SkewNormal: {_POSITIVE} {_BOUNDED} GeneralizedPareto Pareto
Skellam: Bernoulli BetaBinomial Binomial DiscreteUniform Geometric NegativeBinomial Poisson
Geometric NegativeBinomial Poisson: DiscreteUniform
Cauchy Gumbel Laplace Logistic LogitRelaxedBernoulli Normal StudentT:
    {_POSITIVE} {_BOUNDED} GeneralizedPareto Pareto
{_POSITIVE} Pareto: {_BOUNDED}
{_POSITIVE} {_UNIT}: Pareto
TanhNormal: {_POSITIVE} {_UNIT} Pareto
Geometric NegativeBinomial Poisson: Bernoulli BetaBinomial Binomial
Bernoulli BetaBinomial Binomial NegativeBinomial Poisson: Geometric
""")


def has_kl_rule(p, q):
    """Whether a rule is declared for two classes, or for bases of theirs."""
    return any((a.__name__, b.__name__) in KL_RULES for a in p.__mro__ for b in q.__mro__)
