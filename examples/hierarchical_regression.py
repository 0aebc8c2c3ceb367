"""Sample a hierarchical regression of eleven firms' investment, with NUTS.

Each firm of Grunfeld's panel has its own level and trend. Prints the diagnostics, sets the
posterior beside statsmodels' mixed model, and saves a picture of the chains, trends and fit.
"""

import arviz
import chainer.functions as F
import numpy as np
import statsmodels.formula.api as smf
from _common import compare, parse_args, save
from matplotlib.figure import Figure
from statsmodels.datasets import grunfeld

import chainprob
import chainprob.distributions as D
from chainprob import constraints, infer

panel = grunfeld.load_pandas().data
panel = panel.assign(y=np.log(panel.invest), x=np.log(panel.value), t=(panel.year - 1944.5) / 10)
panel["x"] -= panel.x.mean()
firm, FIRMS = panel.firm.factorize()
x, t, y = (panel[name].to_numpy() for name in "xty")


def investment(p: dict) -> D.Normal:
    return D.Normal(p["level"][firm] + p["trend"][firm] * t + p["elasticity"] * x, p["noise"])


def log_density(p: dict):
    # Twenty years pin each firm down, so its effects are sampled as they are, not as scale * z.
    terms = [
        D.Normal(0, 5).log_prob(p["mean"]),
        D.Normal(0, 2).log_prob(p["elasticity"]),
        D.LogNormal(-1, 1).log_prob(p["spread"]),
        D.HalfNormal(1).log_prob(p["noise"]),
        D.Normal(p["mean"][0], p["spread"][0]).log_prob(p["level"]),
        D.Normal(p["mean"][1], p["spread"][1]).log_prob(p["trend"]),
        investment(p).log_prob(y),
    ]
    return sum(map(F.sum, terms))


def draw(posterior, means: dict) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    (chains, trends), fit = figure.subplots(2, 2)
    chains.plot(posterior["elasticity"].values.T, linewidth=0.4, alpha=0.7)
    chains.set(title="Four chains", xlabel="draw", ylabel="elasticity")
    low, middle, high = posterior["trend"].quantile([0.05, 0.5, 0.95], ["chain", "draw"]).values
    order = np.argsort(middle)
    errors = np.array([middle - low, high - middle])[:, order]
    trends.errorbar(middle[order], list(FIRMS[order]), xerr=errors, fmt="o")
    trends.set(title="Each firm's trend, with its 90% interval", xlabel="log growth a decade")
    chainprob.plot(investment(means), y, fit, label="model")
    fit[0].set(title="The fit at the posterior mean", xlabel="log investment")
    fit[0].legend()
    fit[1].set(title="Its calibration")
    return figure


def main() -> None:
    args = parse_args(__doc__, draws=2000)
    if args.device.xp is not np:
        raise SystemExit("nuts runs on the CPU only")
    effects = {name: np.zeros(len(FIRMS)) for name in ("level", "trend")}
    fit = infer.nuts(
        log_density,
        {"elasticity": 0, "noise": 1, "mean": [4, 0], "spread": [1, 1], **effects},
        {"noise": constraints.positive, "spread": constraints.positive},
        draws=args.draws,
        seed=args.seed,
        log_likelihood=lambda p: investment(p).log_prob(y),
        coords={"firm": FIRMS, "effect": ["level", "trend"]},
        dims={"level": "firm", "trend": "firm", "mean": "effect", "spread": "effect"},
    )
    print(arviz.summary(fit, var_names=["elasticity", "noise", "mean", "spread"]).to_string())
    print("divergences:", int(fit.sample_stats["diverging"].sum()), end="\n\n")
    print(arviz.loo(fit))

    theirs = smf.mixedlm(
        "y ~ x + t", panel, groups="firm", re_formula="1", vc_formula={"t": "0 + t"}
    ).fit()
    elasticity = fit.posterior["elasticity"].values
    compare("elasticity", elasticity.mean(), "statsmodels", theirs.params["x"], 3)
    compare("its uncertainty", elasticity.std(), "statsmodels", theirs.bse["x"], 3)
    compare("noise", fit.posterior["noise"].values.mean(), "statsmodels", theirs.scale**0.5, 3)
    new = infer.predictive(investment, fit, seed=args.seed).posterior_predictive["y"].values
    low, high = np.quantile(new, [0.05, 0.95], axis=(0, 1))
    compare("share inside the 90% band", np.mean((low < y) & (y < high)), "aim", 0.9, 3)

    means = {name: draws.values.mean(axis=(0, 1)) for name, draws in fit.posterior.items()}
    save(draw(fit.posterior, means), args.out / "hierarchical_regression.png")


if __name__ == "__main__":
    main()
