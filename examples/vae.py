"""Train a variational autoencoder on scikit-learn's handwritten digits.

Prints the held-out ELBO beside an independent-pixel baseline, and saves a picture of
reconstructions and samples.
"""

import argparse
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import training
from chainer.training import extensions
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import chainprob
import chainprob.distributions as D

PIXELS, HIDDEN, LATENT = 64, 128, 8
BATCH, DRAWS = 64, 8  # 64 images x 8 draws x 64 pixels is enough for the compiled kernel
HELD_OUT = 320


class VAE(chainer.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.encoder = chainer.Sequential(
                L.Linear(PIXELS, HIDDEN), F.relu, L.Linear(HIDDEN, 2 * LATENT)
            )
            self.decoder_hidden = L.Linear(LATENT, HIDDEN)
            self.decoder_output = L.Linear(HIDDEN, PIXELS)

    def posterior(self, x: np.ndarray) -> D.Independent:
        loc, log_scale = F.split_axis(self.encoder(x), 2, axis=1)
        return D.Independent(D.Normal(loc, log_scale=log_scale), 1)

    def prior(self) -> D.Independent:
        return D.Independent(D.Normal(self.xp.zeros(LATENT, np.float32), 1), 1)

    def likelihood(self, z: chainer.Variable) -> D.Independent:
        hidden = F.relu(self.decoder_hidden(z, n_batch_axes=z.ndim - 1))
        logit = self.decoder_output(hidden, n_batch_axes=z.ndim - 1)
        return D.Independent(D.Bernoulli(logit=logit), 1)

    def elbo(self, x: np.ndarray, draws: int) -> chainer.Variable:
        posterior = self.posterior(x)
        reconstruction = self.likelihood(posterior.sample(draws)).log_prob(x)
        return F.mean(reconstruction) - F.mean(chainprob.kl_divergence(posterior, self.prior()))

    def forward(self, x: np.ndarray) -> chainer.Variable:
        elbo = self.elbo(x, DRAWS)
        chainer.report({"elbo": elbo}, self)
        return -elbo


def binary_digits() -> tuple[np.ndarray, np.ndarray]:
    images = np.random.default_rng(0).permutation(load_digits().data >= 8).astype(np.float32)
    return images[HELD_OUT:], images[:HELD_OUT]


def baseline(train: np.ndarray, test: np.ndarray) -> float:
    """The held-out log-likelihood of one smoothed coin for each pixel."""
    pixels = D.Independent(D.Bernoulli(p=(train.sum(axis=0) + 1) / (len(train) + 2)), 1)
    return float(pixels.log_prob(test).array.mean())


def fit(model: VAE, train: np.ndarray, test: np.ndarray, epochs: int, out: Path) -> None:
    optimizer = chainer.optimizers.Adam(alpha=2e-3).setup(model)
    batches = chainer.iterators.SerialIterator(train, BATCH)
    held_out = chainer.iterators.SerialIterator(test, BATCH, repeat=False, shuffle=False)
    updater = training.updaters.StandardUpdater(batches, optimizer, device=model.device)
    trainer = training.Trainer(updater, (epochs, "epoch"), out=str(out))
    every = (max(1, epochs // 10), "epoch")
    trainer.extend(extensions.Evaluator(held_out, model, device=model.device), trigger=every)
    trainer.extend(extensions.LogReport(trigger=every))
    columns = ["epoch", "main/elbo", "validation/main/elbo", "elapsed_time"]
    trainer.extend(extensions.PrintReport(columns))
    trainer.run()


def save_picture(model: VAE, images: np.ndarray, path: Path) -> None:
    rows = {
        "held-out digits": chainer.Variable(images),
        "reconstructions": model.likelihood(model.posterior(images).mean).mean,
        "samples from the prior": model.likelihood(model.prior().sample(len(images))).mean,
    }
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for axes, (title, row) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        tiles = chainer.backends.cuda.to_cpu(row.array).reshape(-1, 8, 8)
        spaced = np.pad(tiles, ((0, 0), (0, 0), (1, 1)))
        axes.imshow(np.hstack(spaced), cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title, loc="left")
        axes.set_axis_off()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("result"), help="where the picture goes")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        device = chainer.get_device(args.device)
        device.use()
    except (RuntimeError, ValueError) as error:
        parser.error(f"cannot use device {args.device} (a GPU needs a cuda extra): {error}")
    np.random.seed(args.seed)
    device.xp.random.seed(args.seed)

    train, test = binary_digits()
    model = VAE()
    model.to_device(device)
    fit(model, train, test, args.epochs, args.out)

    with chainer.no_backprop_mode():
        elbo = float(model.elbo(device.send(test), draws=100).array)
        save_picture(model, device.send(test[:14]), args.out / "vae.png")
    print(f"held-out ELBO:              {elbo:.2f} nats per image")
    print(f"independent-pixel baseline: {baseline(train, test):.2f} nats per image")
    print(f"picture: {args.out / 'vae.png'}")


if __name__ == "__main__":
    main()
