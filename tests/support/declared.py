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
Bartlett: log_prob
Bernoulli: log_prob prob tails log_tails icdf mean mode variance stddev entropy enumerate_support
Beta: log_prob mean mode variance entropy
BetaBase: log_tails icdf
BetaBinomial: log_prob log_tails mean mode variance entropy
_BinaryConcrete: tails log_tails
Binomial: log_prob log_tails mean mode variance entropy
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
Discretized: log_prob sample_n
Exponential: log_prob log_tails icdf mean mode stddev entropy
FisherSnedecor: log_prob mean mode variance entropy
GammaBase: log_prob log_tails icdf mean mode stddev entropy
GeneralizedPareto: log_prob log_tails icdf mean mode stddev entropy
Geometric: log_prob log_tails icdf mean mode stddev entropy
HalfCauchy: log_prob log_tails icdf mean mode stddev entropy
HalfNormal: log_prob log_tails icdf mean mode stddev entropy
HiddenMarkovModel: log_prob mean variance emission filter smooth viterbi sample_posterior sample_n
Independent: log_prob prob tails log_tails icdf mean mode variance stddev covariance entropy
    log_interval_prob distribution reinterpreted_batch_ndims sample_n sample_and_log_prob
InverseGamma: log_prob log_tails icdf mean mode stddev entropy
InverseWishart: mean mode variance entropy
Kumaraswamy: log_prob log_tails icdf mean mode stddev entropy
LKJCholesky: log_prob mean mode variance stddev entropy dim
LinearGaussianSSM: log_prob mean mode variance entropy initial transition_noise observation_noise
    filter smooth sample_posterior sample_n
LocationScale: log_prob log_tails icdf mean mode stddev entropy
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
    log_interval_prob posterior sample_n
MixtureSameFamily: components
Multinomial: log_prob entropy
MultivariateNormal: log_prob variance covariance entropy d marginal condition
MultivariateStudentT: log_prob mean mode variance covariance entropy
NegativeBinomial: log_prob log_tails mean mode variance from_mean_dispersion
Normal: log_prob tails log_tails icdf mean mode variance stddev entropy
OneHotCategorical: log_prob mode entropy enumerate_support
Parametric: sample_n sample
Pareto: log_prob log_tails icdf mean mode stddev entropy
Poisson: log_prob log_tails mean mode variance entropy
RelaxedBernoulli: log_prob icdf sample_straight_through
RelaxedOneHotCategorical: sample_straight_through
Scalar: tails variance stddev
ScalarWrapper: log_prob tails log_tails icdf mean variance entropy base
ScoredByNoise: sample_and_log_prob
SequenceModel: num_steps forecast
StudentT: log_prob log_tails icdf mean mode stddev entropy
TanhNormal: log_prob tails log_tails icdf median
TransformedDistribution: log_prob tails log_tails icdf mean mode variance stddev entropy base
    transforms sample_n sample sample_and_log_prob
Trials: enumerate_support
Truncated: icdf sample_n
TruncatedNormal: log_prob log_tails icdf mean mode stddev entropy
Uniform: log_prob tails log_tails icdf mean mode stddev entropy
VonMises: log_prob log_tails icdf mean mode variance entropy
Weibull: log_prob log_tails icdf mean mode stddev entropy
Wishart: mean mode variance entropy
ZeroGate: sample_n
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
    """.split()
} | _read("""
Bernoulli: Poisson
Beta: ContinuousBernoulli Exponential GammaBase Normal Uniform
ContinuousBernoulli: Exponential Normal Uniform
Exponential: GammaBase Gumbel Normal
GammaBase: Exponential Gumbel Normal
Gumbel Laplace: Normal
Normal: Gumbel Laplace
Pareto: Exponential GammaBase Normal
Uniform: Beta ContinuousBernoulli Exponential GammaBase Gumbel Normal Pareto
Independent LowRankMultivariateNormal MultivariateNormal:
    Independent LowRankMultivariateNormal MultivariateNormal
Masked: Distribution
Distribution: Masked
""")

_GAMMAS = "Chisquare Exponential Gamma InverseGamma"
_POSITIVE = f"{_GAMMAS} FisherSnedecor HalfCauchy HalfNormal LogNormal Weibull"
_UNIT = "Beta ContinuousBernoulli Kumaraswamy RelaxedBernoulli"
_BOUNDED = f"{_UNIT} Delta TanhNormal Uniform"

# The pairs with no rule whose divergence is infinite, because their supports differ.
INFINITE_KL = _read(f"""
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
