"""Train a variational autoencoder on scikit-learn's handwritten digits.

Prints held-out bounds on the log-likelihood beside an independent-pixel baseline, and saves a
picture of reconstructions and samples. For data-parallel training, run
"mpiexec -n 2 python examples/vae.py --distributed".
"""

import _vae_run
import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

import chainprob
import chainprob.distributions as D
from chainprob.estimators import elbo, importance_weighted_bound

PIXELS, HIDDEN, REALS, BITS = 64, 128, 8, 16
BATCH, DRAWS, TEMPERATURE = 64, 8, 0.5
BOUNDS = {"elbo": elbo, "iwae": importance_weighted_bound}


class VAE(chainer.Chain):
    def __init__(self, latent: str = "normal") -> None:
        super().__init__()
        self.latent = latent
        size, self.outputs = (REALS, 2 * REALS) if latent == "normal" else (BITS, BITS)
        with self.init_scope():
            self.encoder = chainer.Sequential(
                L.Linear(PIXELS, HIDDEN), F.relu, L.Linear(HIDDEN, self.outputs)
            )
            self.decoder_hidden = L.Linear(size, HIDDEN)
            self.decoder_output = L.Linear(HIDDEN, PIXELS)

    @property
    def relaxed(self) -> bool:
        """Relaxed bits serve for training only. The model is always judged on real ones."""
        return self.latent == "relaxed" and chainer.config.train

    def code(self, h: chainer.Variable) -> D.Independent:
        """The estimators differentiate through draws if they can, else by the score function."""
        if self.latent == "normal":
            loc, log_scale = F.split_axis(h, 2, axis=-1)
            return D.Independent(D.Normal(loc, log_scale=log_scale), 1)
        if self.relaxed:
            return D.Independent(D.LogitRelaxedBernoulli(TEMPERATURE, logit=h), 1)
        return D.Independent(D.Bernoulli(logit=h), 1)

    def prior(self) -> D.Independent:
        return self.code(self.xp.zeros(self.outputs, np.float32))

    def posterior(self, x: np.ndarray) -> D.Independent:
        return self.code(self.encoder(x))

    def likelihood(self, z: chainer.Variable) -> D.Independent:
        z = F.sigmoid(z) if self.relaxed else F.cast(z, np.float32)
        hidden = F.relu(self.decoder_hidden(z, n_batch_axes=z.ndim - 1))
        logit = self.decoder_output(hidden, n_batch_axes=z.ndim - 1)
        return D.Independent(D.Bernoulli(logit=logit), 1)

    def forward(self, x: np.ndarray, bound: str, draws: int, rng) -> chainer.Variable:
        """A lower bound on the log-likelihood of each image."""

        def log_joint(z: chainer.Variable) -> chainer.Variable:
            return self.prior().log_prob(z) + self.likelihood(z).log_prob(x)

        return BOUNDS[bound](log_joint, self.posterior(x), draws, rng)


def training(optimizer, train: np.ndarray, bound: str, seed: int, rank=0, ranks=1):
    """Returns a function that trains for an epoch. Each MPI rank takes its share of a batch."""
    model = optimizer.target

    def loss(x: np.ndarray, rng) -> chainer.Variable:
        # The mean over the ranks is then the batch's, even if their shares are uneven.
        return F.sum(model(x, bound, DRAWS, rng)) * (-ranks / BATCH)

    step = chainprob.jit_update(optimizer, loss)

    def train_epoch() -> float:
        order = _vae_run.stream(np, seed, optimizer.epoch).permutation(len(train))
        noise = _vae_run.stream(model.xp, seed, optimizer.epoch, rank)
        batches = order[: len(train) - len(train) % BATCH].reshape(-1, BATCH)[:, rank::ranks]
        total = sum(step(model.device.send(train[batch]), noise).array for batch in batches)
        optimizer.new_epoch()
        return -float(total) / len(batches)

    return train_epoch


def main() -> None:
    run = _vae_run.Run(__doc__, BOUNDS)
    args, (train, test) = run.args, _vae_run.binary_digits()
    np.random.seed(args.seed)  # Every rank starts from the same weights.
    model = VAE(args.latent).to_device(run.device)
    optimizer = run.prepared(chainer.optimizers.Adam(alpha=2e-3).setup(model))
    train_epoch = training(optimizer, train, args.bound, args.seed, run.rank, run.ranks)
    run.train(optimizer, train_epoch, lambda: _vae_run.held_out(model, test, args.bound, DRAWS))
    run.report(model, train, test)


if __name__ == "__main__":
    main()
