"""What each rank does for test_distributed.py: ``two_ranks.py FOLDER EPOCHS``."""

import pickle
import sys
from pathlib import Path
from unittest import mock

import chainer
import chainer.functions as F
import numpy as np

from chainprob._random import Noise

from support.vae_runs import helper, run, vae

CASES = [("normal", "elbo", 64), ("normal", "iwae", 7), ("discrete", "iwae", 64)]


def shared_noise(rank, ranks):
    """Gives each image of a batch the same noise, whichever rank it goes to."""

    def share_of(sampler):
        def draw(noise, shape, *dtype):
            return sampler(noise, (shape[0], vae.BATCH, shape[2]), *dtype)[:, rank::ranks]

        return draw

    return mock.patch.multiple(
        Noise, normal=share_of(Noise.normal), uniform=share_of(Noise.uniform)
    )


def one_step(latent, bound, batch, comm=None):
    """The example's score and gradients after an epoch of one batch."""
    place = (comm.rank, comm.size) if comm else (0, 1)
    np.random.seed(0)
    model, images = vae.VAE(latent), helper.binary_digits()[0][:batch]
    optimizer = chainer.optimizers.SGD().setup(model)
    optimizer = helper.shared(optimizer, comm) if comm else optimizer
    same_stream = mock.patch.object(
        helper, "stream", side_effect=lambda *_: np.random.default_rng(0)
    )
    with shared_noise(*place), same_stream, mock.patch.object(vae, "BATCH", batch):
        score = vae.training(optimizer, images, bound, 0, *place)()
    score = comm.allreduce_obj(score) / comm.size if comm else score
    return {"score": score} | {name: p.grad for name, p in model.namedparams()}


def seen_in_two_epochs(comm):
    """The images and the first normal draws of each of the example's steps."""
    seen = []

    def step(x, rng):
        seen.append((x, rng.standard_normal(10000)))
        return chainer.Variable(np.zeros(()))

    optimizer, images = chainer.optimizers.SGD().setup(vae.VAE()), np.eye(64, dtype=np.float32)
    with mock.patch("chainprob.jit_update", return_value=step):
        train_epoch = vae.training(optimizer, images, "elbo", 0, comm.rank, comm.size)
    for _ in range(2):
        train_epoch()
    return seen


def awkward_arrays(comm):
    link = chainer.Link()
    with link.init_scope():
        link.strided, link.read_only = chainer.Parameter(0, (3, 2)), chainer.Parameter(0, (2,))
    link.strided.array = np.float32(np.arange(6).reshape(2, 3) + 10 * comm.rank).T
    link.cleargrads()
    joined = F.concat([link.strided, np.ones((3, 1), np.float32)])
    (F.sum(joined**2) + (1 + comm.rank) * F.sum(link.read_only)).backward()
    assert not link.strided.grad.flags.c_contiguous
    assert not link.read_only.grad.flags.writeable
    comm.multi_node_mean_grad(link)
    comm.bcast_data(link)
    return link.strided.array, link.strided.grad, link.read_only.grad


def refusal(folder, *flags):
    try:
        run(folder, "--distributed", "--resume", *flags)
    except SystemExit as stop:
        return stop.code
    return None


def main(folder, epochs):
    import chainermn

    comm = chainermn.create_communicator("naive")
    with mock.patch("chainermn.global_except_hook.add_hook"):  # "python -m mpi4py" does its job
        run(folder, "--distributed", "--epochs", epochs)
        refusals = refusal(folder / "empty"), refusal(folder, "--seed", 1)
    results = {
        "steps": {case: one_step(*case, comm) for case in CASES},
        "seen": seen_in_two_epochs(comm),
        "awkward": awkward_arrays(comm),
        "refusals": refusals,
    }
    (folder / f"rank{comm.rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
