"""Bayesian regression of doctor visits in the RAND health insurance data, by variational inference.

The visits are negative binomial. The weights get a low-rank Gaussian posterior and the dispersion a
Gamma one. With 20,190 rows the posterior should be close to statsmodels' maximum-likelihood fit and
its standard errors, so this prints and draws the two side by side.
"""

import chainer
import chainer.functions as F
import numpy as np
from _common import compare, parse_args, save, to_host
from matplotlib.figure import Figure
from scipy import stats
from statsmodels.datasets import randhie
from statsmodels.discrete.discrete_model import NegativeBinomial

import chainprob.distributions as D
from chainprob import kl_divergence
from chainprob.links import Trainable

RANK, DRAWS = 4, 2


class Posterior(chainer.Chain):
    def __init__(self, guess: np.ndarray) -> None:
        super().__init__()
        factor, diagonal = np.random.normal(0, 0.01, (len(guess), RANK)), np.full(len(guess), 1e-3)
        with self.init_scope():
            self.weights = Trainable(D.LowRankMultivariateNormal, guess, factor, diagonal)
            # A narrow Gamma's shape and scale can only move together. Its shape and mean need not.
            self.log_shape = chainer.Parameter(np.array(6.0))
            self.log_mean = chainer.Parameter(np.array(0.0))

    def forward(self) -> tuple[D.LowRankMultivariateNormal, D.Gamma]:
        dispersion = D.Gamma(F.exp(self.log_shape), F.exp(self.log_mean - self.log_shape))
        return self.weights(), dispersion


def log_likelihood(weights, dispersion, x: np.ndarray, y: np.ndarray) -> chainer.Variable:
    """One value for each draw, given draws along the first axis."""
    visits = D.NegativeBinomial(1 / dispersion[:, None], log_mean=F.matmul(weights, x.T))
    return F.sum(visits.log_prob(y), 1)


def elbo(posterior: Posterior, x: np.ndarray, y: np.ndarray) -> chainer.Variable:
    weights, dispersion = posterior()
    weights_prior = D.Independent(D.Normal(posterior.xp.zeros(x.shape[1]), 5), 1)
    fit = F.mean(log_likelihood(weights.sample(DRAWS), dispersion.sample(DRAWS), x, y))
    return fit - kl_divergence(weights, weights_prior) - kl_divergence(dispersion, D.Gamma(1, 1))


def main() -> None:
    args = parse_args(__doc__, steps=600)
    data = randhie.load_pandas()
    inputs = ((data.exog - data.exog.mean()) / data.exog.std(ddof=0)).assign(constant=1.0)
    x, y = args.device.send((inputs.to_numpy(), data.endog.to_numpy()))

    guess = np.append(np.zeros(data.exog.shape[1]), np.log(data.endog.mean()))
    posterior = Posterior(guess).to_device(args.device)
    optimizer = chainer.optimizers.Adam(beta2=0.9).setup(posterior)
    for log_width in posterior.weights.raw_cov_diag, posterior.log_shape:
        log_width.update_rule.hyperparam.eta = 20  # logarithms need longer steps than weights
    for step, rate in enumerate(np.geomspace(0.02, 0.0002, args.steps), 1):
        optimizer.alpha = rate
        optimizer.update(lambda: -elbo(posterior, x, y))
        if step % max(1, args.steps // 10) == 0:
            print(f"step {step:5}  ELBO {to_host(elbo(posterior, x, y)):.1f}", flush=True)

    weights, dispersion = posterior()
    mean = np.append(to_host(weights.mean), to_host(dispersion.mean))
    stddev = np.append(to_host(weights.stddev), to_host(dispersion.stddev))
    theirs = NegativeBinomial(data.endog, inputs).fit(method="newton", disp=False)
    best, error = theirs.params.to_numpy(), theirs.bse.to_numpy()
    at_mean = to_host(log_likelihood(weights.mean[None], dispersion.mean[None], x, y)).item()
    compare("log-likelihood at the mean", at_mean, "statsmodels' maximum", theirs.llf, 2)
    for k, name in enumerate([*inputs, "dispersion"]):
        compare(f"{name} mean", mean[k], "statsmodels", best[k], 4)
        compare(f"{name} stddev", stddev[k], "statsmodels", error[k], 4)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows = np.arange(data.exog.shape[1])
    left.errorbar(mean[rows], rows - 0.15, xerr=1.96 * stddev[rows], fmt=".")
    left.errorbar(best[rows], rows + 0.15, xerr=1.96 * error[rows], fmt=".")
    left.axvline(0, color="gray", linewidth=0.5)
    left.set_yticks(rows, data.exog.columns)
    left.set(xlabel="weight of each z-scored input, with its 95% interval")
    grid = best[-1] + error[-1] * np.linspace(-4, 4, 200)
    right.plot(grid, to_host(dispersion.prob(args.device.send(grid))), label="posterior")
    right.plot(grid, stats.norm(best[-1], error[-1]).pdf(grid), "--", label="statsmodels")
    right.set(xlabel="dispersion", ylabel="density")
    right.legend()
    save(figure, args.out / "count_regression.png")


if __name__ == "__main__":
    main()
