"""The families. ``import chainprob.distributions as D`` replaces Chainer's module."""

# Importing these registers their rules.
from chainprob.distributions import _domain_transforms, _moved
from chainprob.distributions._bases.sequence import SequenceModel
from chainprob.distributions._core.detach import detached
from chainprob.distributions._core.fused import (
    ElementwiseDistribution,
    fused,
    fused_kl,
    fused_property,
)
from chainprob.distributions._core.parameter_set import ParameterSet, describe_violation
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.distributions._foreign import adopted, taking_numbers
from chainprob.distributions._kl import cross_family, gaussian, infinite
from chainprob.distributions._laws.methods import central_levels, crps, is_atom, log_interval_prob
from chainprob.distributions._wrappers.base import Wrapper
from chainprob.distributions._wrappers.joining import concatenate, stack
from chainprob.distributions._wrappers.mixture_draws import with_implicit_draws
from chainprob.distributions.asymmetric_laplace import AsymmetricLaplace
from chainprob.distributions.bernoulli import Bernoulli
from chainprob.distributions.beta import Beta
from chainprob.distributions.beta_binomial import BetaBinomial
from chainprob.distributions.binomial import Binomial
from chainprob.distributions.car import CAR
from chainprob.distributions.categorical import Categorical
from chainprob.distributions.cauchy import Cauchy
from chainprob.distributions.censored import Censored
from chainprob.distributions.chisquare import Chisquare
from chainprob.distributions.continuous_bernoulli import ContinuousBernoulli
from chainprob.distributions.delta import Delta
from chainprob.distributions.dirichlet import Dirichlet
from chainprob.distributions.dirichlet_multinomial import DirichletMultinomial
from chainprob.distributions.discrete_uniform import DiscreteUniform
from chainprob.distributions.discretized import Discretized
from chainprob.distributions.empirical import Empirical
from chainprob.distributions.exponential import Exponential
from chainprob.distributions.fisher_snedecor import FisherSnedecor
from chainprob.distributions.gamma import Gamma
from chainprob.distributions.gaussian_copula import GaussianCopula
from chainprob.distributions.gaussian_noise import GaussianNoise
from chainprob.distributions.gaussian_random_walk import GaussianRandomWalk
from chainprob.distributions.generalized_extreme_value import GeneralizedExtremeValue
from chainprob.distributions.generalized_normal import GeneralizedNormal
from chainprob.distributions.generalized_pareto import GeneralizedPareto
from chainprob.distributions.geometric import Geometric
from chainprob.distributions.gompertz import Gompertz
from chainprob.distributions.gumbel import Gumbel
from chainprob.distributions.half_cauchy import HalfCauchy
from chainprob.distributions.half_normal import HalfNormal
from chainprob.distributions.hidden_markov_model import HiddenMarkovModel
from chainprob.distributions.hurdle import Hurdle
from chainprob.distributions.hypergeometric import Hypergeometric
from chainprob.distributions.independent import Independent
from chainprob.distributions.inverse_gamma import InverseGamma
from chainprob.distributions.inverse_gaussian import InverseGaussian
from chainprob.distributions.inverse_wishart import InverseWishart
from chainprob.distributions.kumaraswamy import Kumaraswamy
from chainprob.distributions.laplace import Laplace
from chainprob.distributions.linear_chain_crf import LinearChainCRF
from chainprob.distributions.linear_gaussian_ssm import LinearGaussianSSM
from chainprob.distributions.lkj import LKJ
from chainprob.distributions.lkj_cholesky import LKJCholesky
from chainprob.distributions.log_logistic import LogLogistic
from chainprob.distributions.log_normal import LogNormal
from chainprob.distributions.logistic import Logistic
from chainprob.distributions.logistic_normal import LogisticNormal
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.masked import Masked
from chainprob.distributions.matrix_normal import MatrixNormal
from chainprob.distributions.mixture import Mixture
from chainprob.distributions.mixture_same_family import MixtureSameFamily
from chainprob.distributions.multinomial import Multinomial
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.distributions.multivariate_student_t import MultivariateStudentT
from chainprob.distributions.negative_binomial import NegativeBinomial
from chainprob.distributions.normal import Normal
from chainprob.distributions.one_hot_categorical import OneHotCategorical
from chainprob.distributions.one_hot_categorical_straight_through import (
    OneHotCategoricalStraightThrough,
)
from chainprob.distributions.ordered_logistic import OrderedLogistic
from chainprob.distributions.pareto import Pareto
from chainprob.distributions.plackett_luce import PlackettLuce
from chainprob.distributions.poisson import Poisson
from chainprob.distributions.relaxed_bernoulli import LogitRelaxedBernoulli, RelaxedBernoulli
from chainprob.distributions.relaxed_one_hot_categorical import (
    ExpRelaxedOneHotCategorical,
    RelaxedOneHotCategorical,
)
from chainprob.distributions.skellam import Skellam
from chainprob.distributions.skew_normal import SkewNormal
from chainprob.distributions.student_t import StudentT
from chainprob.distributions.tanh_normal import TanhNormal
from chainprob.distributions.transformed_distribution import TransformedDistribution
from chainprob.distributions.triangular import Triangular
from chainprob.distributions.truncated import Truncated
from chainprob.distributions.truncated_normal import TruncatedNormal
from chainprob.distributions.tweedie import Tweedie
from chainprob.distributions.uniform import Uniform
from chainprob.distributions.von_mises import VonMises
from chainprob.distributions.von_mises_fisher import VonMisesFisher
from chainprob.distributions.weibull import Weibull
from chainprob.distributions.wishart import Wishart
from chainprob.distributions.zero_inflated import ZeroInflated
from chainprob.distributions.zero_sum_normal import ZeroSumNormal

__all__ = [
    "CAR",
    "LKJ",
    "AsymmetricLaplace",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chisquare",
    "ContinuousBernoulli",
    "Delta",
    "Dirichlet",
    "DirichletMultinomial",
    "DiscreteUniform",
    "Discretized",
    "ElementwiseDistribution",
    "Empirical",
    "ExpRelaxedOneHotCategorical",
    "Exponential",
    "FisherSnedecor",
    "Gamma",
    "GaussianCopula",
    "GaussianNoise",
    "GaussianRandomWalk",
    "GeneralizedExtremeValue",
    "GeneralizedNormal",
    "GeneralizedPareto",
    "Geometric",
    "Gompertz",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HiddenMarkovModel",
    "Hurdle",
    "Hypergeometric",
    "Independent",
    "InverseGamma",
    "InverseGaussian",
    "InverseWishart",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "LinearChainCRF",
    "LinearGaussianSSM",
    "LogLogistic",
    "LogNormal",
    "Logistic",
    "LogisticNormal",
    "LogitRelaxedBernoulli",
    "LowRankMultivariateNormal",
    "Masked",
    "MatrixNormal",
    "Mixture",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "OrderedLogistic",
    "Pareto",
    "PlackettLuce",
    "Poisson",
    "RelaxedBernoulli",
    "RelaxedOneHotCategorical",
    "Skellam",
    "SkewNormal",
    "StudentT",
    "TanhNormal",
    "TransformedDistribution",
    "Triangular",
    "Truncated",
    "TruncatedNormal",
    "Tweedie",
    "Uniform",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "Wishart",
    "ZeroInflated",
    "ZeroSumNormal",
    "fused",
    "fused_kl",
    "fused_property",
    "parameter",
]
