"""What surrounds the VAE example's training: flags, data, MPI, snapshots, logs and results."""

import argparse
import os
import sys
from pathlib import Path

import _snapshot
import chainer
import chainer.functions as F
import numpy as np
from chainer import training
from chainer.training import extensions
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

import chainprob.distributions as D

HELD_OUT = 320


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


def held_out(model: chainer.Link, test: np.ndarray, bound: str, draws: int) -> float:
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        return F.mean(model(model.device.send(test), bound, draws, stream(model.xp, 0))).item()


def save_picture(model: chainer.Link, images: np.ndarray, path: Path) -> None:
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


def set_up(description: str, bounds) -> tuple:
    """Read the flags. Returns them, the device, and a communicator or None."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    add("--epochs", type=int, default=60)
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("result"), help="for the picture, log and snapshot")
    add("--bound", choices=bounds, default="elbo", help="iwae is the importance-weighted bound")
    add(
        "--latent",
        choices=["normal", "discrete", "relaxed"],
        default="normal",
        help="discrete is bits trained by the score function, and relaxed by a relaxation",
    )
    add("--distributed", action="store_true", help="share each batch among MPI ranks")
    add("--resume", action="store_true", help="go on from the snapshot in --out")
    args = parser.parse_args()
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
    if not args.distributed:
        return args, device, None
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


class EpochUpdater(training.Updater):
    """Each update is a whole epoch, so that the optimizer holds all that a snapshot needs."""

    def __init__(self, optimizer, train_epoch) -> None:
        self.optimizer, self.train_epoch = optimizer, train_epoch

    epoch = epoch_detail = iteration = property(lambda self: self.optimizer.epoch)
    previous_epoch_detail = property(lambda self: self.epoch - 1)

    def get_all_optimizers(self) -> dict:
        return {"main": self.optimizer}

    def update(self) -> None:
        chainer.report({"elbo": self.train_epoch()}, self.optimizer.target)

    def finalize(self) -> None:
        pass


class Run:
    """One process's part in a run. Rank 0 does all the writing."""

    def __init__(self, description: str, bounds) -> None:
        self.args, self.device, self.comm = args, device, comm = set_up(description, bounds)
        self.rank, self.ranks = (comm.rank, comm.size) if comm else (0, 1)
        self.snapshot = args.out / "vae-snapshot.npz"
        self.settings = {"seed": args.seed, "bound": args.bound, "latent": args.latent}
        self.settings |= {"ranks": self.ranks, "arrays": device.xp.__name__}

    def prepared(self, optimizer):
        """Resumed from the snapshot, and averaging its gradients over the ranks, as flags ask."""
        if self.args.resume:
            try:
                _snapshot.load(self.snapshot, optimizer, self.settings, self.comm)
            except _snapshot.SnapshotError as error:
                sys.exit(1 if self.rank else f"cannot resume: {error}")
            if not self.rank:
                print(f"resumed after epoch {optimizer.epoch}", flush=True)
        return shared(optimizer, self.comm) if self.comm else optimizer

    def train(self, optimizer, train_epoch, evaluate) -> None:
        def mean_of_ranks() -> float:
            score = train_epoch()
            return self.comm.allreduce_obj(score) / self.ranks if self.comm else score

        epochs, updater = self.args.epochs, EpochUpdater(optimizer, mean_of_ranks)
        trainer = training.Trainer(updater, lambda _: updater.epoch >= epochs, str(self.args.out))
        if not self.rank:
            every = (max(1, epochs // 10), "epoch")
            trainer.extend(lambda _: _snapshot.save(self.snapshot, optimizer, self.settings))
            trainer.extend(
                lambda _: chainer.report({"validation/main/elbo": evaluate()}),
                name="evaluate",
                trigger=every,
                priority=training.PRIORITY_WRITER,
            )
            trainer.extend(extensions.LogReport(trigger=every))
            columns = ["epoch", "main/elbo", "validation/main/elbo", "elapsed_time"]
            trainer.extend(extensions.PrintReport(columns))
        trainer.run(show_loop_exception_msg=False)

    def report(self, model: chainer.Link, train: np.ndarray, test: np.ndarray) -> None:
        if self.rank:
            return
        results = {
            "held-out ELBO": held_out(model, test, "elbo", 100),
            "held-out bound from 100 weighted draws": held_out(model, test, "iwae", 100),
            "independent-pixel baseline": baseline(train, test),
        }
        for name, value in results.items():
            print(f"{name + ':':40} {value:.2f} nats per image")
        save_picture(model, self.device.send(test[:14]), self.args.out / "vae.png")
        print(f"picture: {self.args.out / 'vae.png'}")


def shared(optimizer, comm):
    """An optimizer that averages each step's gradients over the ranks."""
    import chainermn

    optimizer = chainermn.create_multi_node_optimizer(optimizer, comm)
    optimizer.update()  # The first one only sends the weights, and would cost a step.
    return optimizer
