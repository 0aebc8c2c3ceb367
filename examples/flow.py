"""Model the colours of a photograph with a spline flow, and with a Gaussian mixture.

Prints the held-out log-likelihood of each beside that of scikit-learn's mixture, and saves a
picture of their samples.
"""

import chainer
import chainer.functions as F
import numpy as np
from _common import compare, parse_args, save, to_host
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.datasets import load_sample_image
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

import chainprob.distributions as D
from chainprob import links

TRAIN, HELD_OUT, BATCH, COMPONENTS, LAYERS = 20_000, 10_000, 512, 10, 3


def spline_flow() -> links.Flow:
    layers = [links.SplineAutoregressive(3, (48, 48), flip=k % 2 == 0) for k in range(LAYERS)]
    return links.Flow(3, layers)


def gaussian_mixture(train: np.ndarray) -> links.Trainable:
    centres = KMeans(COMPONENTS).fit(train).cluster_centers_
    scales = np.tile(np.eye(3, dtype=np.float32) / 2, (COMPONENTS, 1, 1))
    return links.Trainable(
        D.MixtureSameFamily,
        links.Trainable(D.Categorical, logit=np.zeros(COMPONENTS, np.float32)),
        links.Trainable(D.MultivariateNormal, centres, scale_tril=scales),
    )


def fit(name: str, model: chainer.Link, train: np.ndarray, steps: int, rate: float) -> None:
    optimizer = chainer.optimizers.Adam(beta2=0.99).setup(model)
    for step in range(1, steps + 1):
        batch = model.device.send(train[np.random.randint(len(train), size=BATCH)])
        loss = -F.mean(model().log_prob(batch))
        model.cleargrads()
        loss.backward()
        optimizer.alpha = rate * (1 - (step - 1) / steps)
        optimizer.update()
        if step % max(1, steps // 5) == 0:
            print(f"{name} step {step:5}  batch log-likelihood {-to_host(loss):.3f}", flush=True)


def main() -> None:
    args = parse_args(__doc__, steps=800)
    # Noise turns the 256 levels of red, green and blue into numbers that have a density.
    rng = np.random.default_rng(0)
    pixels = rng.permutation(load_sample_image("flower.jpg").reshape(-1, 3))[: TRAIN + HELD_OUT]
    colours = (pixels + rng.random(pixels.shape)) / 256
    whitening = PCA(whiten=True).fit(colours[:TRAIN])
    train, test = np.split(whitening.transform(colours).astype(np.float32), [TRAIN])

    models = {"mixture": (gaussian_mixture(train), 0.05), "flow": (spline_flow(), 0.01)}
    for name, (model, rate) in models.items():
        fit(name, model.to_device(args.device), train, args.steps, rate)

    reference = GaussianMixture(COMPONENTS, tol=1e-4).fit(train).score(test)
    shown = {"held-out pixels": test[:3000]}
    with chainer.no_backprop_mode():
        for name, (model, _) in models.items():
            score = to_host(model().log_prob(args.device.send(test))).mean()
            compare(
                f"held-out log-likelihood, {name}", score, "scikit-learn's mixture", reference, 3
            )
            shown[f"{name}: {score:.2f} nats"] = to_host(model().sample(3000))

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (title, points) in zip(panels, shown.items(), strict=True):
        rgb = whitening.inverse_transform(points)
        axes.scatter(rgb[:, 0], rgb[:, 1], s=3, c=rgb.clip(0, 1), linewidths=0)
        axes.set(title=title, xlabel="red", xlim=(-0.1, 1.1), ylim=(-0.1, 1.1))
    panels[0].set(ylabel="green")
    save(figure, args.out / "flow.png")


if __name__ == "__main__":
    main()
