"""Train a variational autoencoder on scikit-learn's handwritten digits.

Prints held-out bounds on the log-likelihood beside an independent-pixel baseline, and saves a
picture of reconstructions and samples. For data-parallel training, run
"mpiexec -n 2 python examples/vae.py --distributed".
"""

import argparse
import os
import sys
from pathlib import Path

import _snapshot
import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import training
from chainer.training import extensions
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

import chainprob.distributions as D
from chainprob.estimators import elbo, importance_weighted_bound

PIXELS, HIDDEN, REALS, BITS = 64, 128, 8, 16
BATCH, DRAWS = 64, 8  # 64 images x 8 draws x 64 pixels is enough for the compiled kernel
HELD_OUT = 320
TEMPERATURE = 0.5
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


def binary_digits() -> tuple[np.ndarray, np.ndarray]:
    images = np.random.default_rng(0).permutation(load_digits().data >= 8).astype(np.float32)
    return images[HELD_OUT:], images[:HELD_OUT]


def baseline(train: np.ndarray, test: np.ndarray) -> float:
    """The held-out log-likelihood of one smoothed coin for each pixel."""
    pixels = D.Independent(D.Bernoulli(p=(train.sum(axis=0) + 1) / (len(train) + 2)), 1)
    return float(pixels.log_prob(test).array.mean())


def stream(xp, seed: int, *key: int):
    """An independent Generator for each key. The seed and the key are all of its state."""
    (state,) = np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)
    return xp.random.default_rng(int(state))


def train_epoch(optimizer, train: np.ndarray, bound: str, seed: int, comm=None) -> float:
    """All ranks shuffle alike, and each takes its share of a batch, with noise of its own."""
    model, total = optimizer.target, 0
    rank, ranks = (comm.rank, comm.size) if comm else (0, 1)
    order = stream(np, seed, optimizer.epoch).permutation(len(train))
    noise = stream(model.xp, seed, optimizer.epoch, rank)
    batches = order[: len(train) - len(train) % BATCH].reshape(-1, BATCH)
    for batch in batches:
        x = model.device.send(train[batch[rank::ranks]])
        # Scaled so that the mean over the ranks is the batch's, even if the shares are uneven.
        loss = F.sum(model(x, bound, DRAWS, noise)) * (-ranks / BATCH)
        model.cleargrads()
        loss.backward()
        if comm:
            comm.multi_node_mean_grad(model)
        optimizer.update()
        total -= loss.array
    optimizer.new_epoch()
    return (comm.allreduce_obj(float(total)) if comm else float(total)) / ranks / len(batches)


class EpochUpdater(training.Updater):
    """Each update is a whole epoch, so that the optimizer holds all that a snapshot needs."""

    def __init__(self, optimizer, *settings) -> None:
        self.optimizer, self.settings = optimizer, settings

    epoch = epoch_detail = iteration = property(lambda self: self.optimizer.epoch)
    previous_epoch_detail = property(lambda self: self.epoch - 1)

    def get_all_optimizers(self) -> dict:
        return {"main": self.optimizer}

    def update(self) -> None:
        chainer.report({"elbo": train_epoch(self.optimizer, *self.settings)}, self.optimizer.target)

    def finalize(self) -> None:
        pass


def held_out(model: VAE, test: np.ndarray, bound: str, draws: int) -> float:
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        return F.mean(model(model.device.send(test), bound, draws, stream(model.xp, 0))).item()


def save_picture(model: VAE, images: np.ndarray, path: Path) -> None:
    rng = stream(model.xp, 0)
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        rows = {
            "held-out digits": chainer.Variable(images),
            "reconstructions": model.likelihood(model.posterior(images).mode).mean,
            "samples from the prior": model.likelihood(model.prior().sample(len(images), rng)).mean,
        }
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    for axes, (title, row) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        tiles = chainer.backends.cuda.to_cpu(row.array).reshape(-1, 8, 8)
        spaced = np.pad(tiles, ((0, 0), (0, 0), (1, 1)))
        axes.imshow(np.hstack(spaced), cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title, loc="left")
        axes.set_axis_off()
    figure.savefig(path, dpi=80)


def set_up() -> tuple:
    """Read the flags. Returns them, the device, and a communicator or None."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    add("--epochs", type=int, default=60)
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("result"), help="for the picture, log and snapshot")
    add("--bound", choices=BOUNDS, default="elbo", help="iwae is the importance-weighted bound")
    add(
        "--latent",
        choices=["normal", "discrete", "relaxed"],
        default="normal",
        help="discrete is bits trained by the score function, and relaxed by a relaxation",
    )
    add("--distributed", action="store_true", help="share each batch among MPI ranks")
    add("--resume", action="store_true", help="go on from the snapshot in --out")
    args, comm = parser.parse_args(), None
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {args.out} as the output folder: {error}")
    try:
        device = chainer.get_device(args.device)
        device.use()
    except (RuntimeError, ValueError) as error:
        parser.error(f"cannot use device {args.device} (a GPU needs a cuda extra): {error}")
    if args.distributed:
        import chainermn

        try:
            comm = chainermn.create_communicator("naive" if device.xp is np else "pure_nccl")
        except (ImportError, RuntimeError) as error:
            parser.error(f"--distributed needs the mpi extra and an MPI, such as mpich: {error}")
        chainermn.global_except_hook.add_hook()  # If one rank fails, stop them all.
        # Ranks that share a machine would otherwise each spin a thread on every core.
        threads = max(1, (os.cpu_count() or 1) // comm.intra_size)
        threadpool_limits(threads)
        os.environ.setdefault("CHAINPROB_NUM_THREADS", str(threads))
        if device.xp is not np:
            device = chainer.get_device(device.device.id + comm.intra_rank)
            device.use()
    return args, device, comm


def main() -> None:
    args, device, comm = set_up()
    leads = comm is None or comm.rank == 0
    train, test = binary_digits()
    np.random.seed(args.seed)  # Every rank starts from the same weights.
    model = VAE(args.latent)
    model.to_device(device)
    optimizer = chainer.optimizers.Adam(alpha=2e-3).setup(model)

    snapshot = args.out / "vae-snapshot.npz"
    settings = {"seed": args.seed, "bound": args.bound, "latent": args.latent}
    settings |= {"ranks": comm.size if comm else 1, "arrays": device.xp.__name__}
    if args.resume:
        try:
            _snapshot.load(snapshot, optimizer, settings, comm)
        except _snapshot.SnapshotError as error:
            sys.exit(f"cannot resume: {error}" if leads else 1)
        if leads:
            print(f"resumed after epoch {optimizer.epoch}", flush=True)

    def evaluate(_) -> None:
        chainer.report({"validation/main/elbo": held_out(model, test, args.bound, DRAWS)})

    updater = EpochUpdater(optimizer, train, args.bound, args.seed, comm)
    trainer = training.Trainer(updater, lambda _: updater.epoch >= args.epochs, str(args.out))
    if leads:
        every = (max(1, args.epochs // 10), "epoch")
        trainer.extend(lambda _: _snapshot.save(snapshot, optimizer, settings))
        trainer.extend(evaluate, trigger=every, priority=training.PRIORITY_WRITER)
        trainer.extend(extensions.LogReport(trigger=every))
        columns = ["epoch", "main/elbo", "validation/main/elbo", "elapsed_time"]
        trainer.extend(extensions.PrintReport(columns))
    trainer.run(show_loop_exception_msg=False)

    if leads:
        results = {
            "held-out ELBO": held_out(model, test, "elbo", 100),
            "held-out bound from 100 weighted draws": held_out(model, test, "iwae", 100),
            "independent-pixel baseline": baseline(train, test),
        }
        for name, value in results.items():
            print(f"{name + ':':40} {value:.2f} nats per image")
        save_picture(model, device.send(test[:14]), args.out / "vae.png")
        print(f"picture: {args.out / 'vae.png'}")


if __name__ == "__main__":
    main()
