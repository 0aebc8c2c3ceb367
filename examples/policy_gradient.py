"""Learn to balance Gymnasium's CartPole by REINFORCE, with a Categorical policy.

Prints the mean return of 100 fresh episodes beside Gymnasium's threshold for solving the task, and
saves a picture of the learning curve and the policy.
"""

import chainer
import chainer.functions as F
import chainer.links as L
import gymnasium
import numpy as np
from _common import compare, parse_args, save, to_host
from matplotlib.figure import Figure

import chainprob.distributions as D
from chainprob.estimators import score_function_surrogate
from chainprob.links import DistributionHead

TASK, EPISODES, HIDDEN, DISCOUNT = "CartPole-v1", 32, 32, 0.99
TYPICAL = np.float32([1, 1, 0.1, 1])  # the size of each state variable; the angle is in radians


class Policy(chainer.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.hidden = L.Linear(4, HIDDEN)
            self.head = DistributionHead(D.Categorical, logit=[0, 0], in_size=HIDDEN)

    def forward(self, states: np.ndarray) -> D.Categorical:
        x = self.device.send(states / TYPICAL)
        return self.head(F.tanh(self.hidden(x, n_batch_axes=x.ndim - 1)))


def play(policy: Policy, count: int) -> list[np.ndarray]:
    """States, actions and rewards, each (episode, step, ...). Rewards are 0 after an episode."""
    games = gymnasium.make_vec(TASK, count)
    state, _ = games.reset(seed=np.random.randint(2**31))
    steps, playing = [], np.ones(count, bool)
    while playing.any():
        with chainer.no_backprop_mode():
            action = to_host(policy(state).sample())
        following, reward, fell, timed_out, _ = games.step(action)
        steps.append((state, action, reward * playing, playing))
        state, playing = following, playing & ~(fell | timed_out)
    games.close()
    return [np.stack(part, axis=1) for part in zip(*steps, strict=True)]


def loss(policy: Policy, states, actions, rewards, playing) -> chainer.Variable:
    to_come = rewards.copy()
    for step in reversed(range(rewards.shape[1] - 1)):
        to_come[:, step] += DISCOUNT * to_come[:, step + 1]
    actions, to_come, playing = policy.device.send((actions, to_come, playing.astype(np.float32)))
    # Each step's baseline is the reward still to come in the other episodes at that step.
    return -F.mean(score_function_surrogate(to_come, policy(states).log_prob(actions) * playing))


def main() -> None:
    args = parse_args(__doc__, updates=30)
    policy = Policy().to_device(args.device)
    optimizer = chainer.optimizers.Adam(alpha=0.01).setup(policy)
    returns = []
    for update in range(1, args.updates + 1):
        states, actions, rewards, playing = play(policy, EPISODES)
        optimizer.update(loss, policy, states, actions, rewards, playing)
        returns.append(rewards.sum(axis=1))
        if update % max(1, args.updates // 10) == 0:
            print(f"update {update:4}  mean return {returns[-1].mean():.1f}", flush=True)

    threshold = gymnasium.spec(TASK).reward_threshold
    _, _, rewards, _ = play(policy, 100)
    compare("mean return", rewards.sum(axis=1).mean(), "Gymnasium's threshold", threshold, 1)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    updates = np.arange(1, args.updates + 1)
    left.fill_between(updates, *np.percentile(returns, [10, 90], axis=1), alpha=0.2, label="10-90%")
    left.plot(updates, np.mean(returns, axis=1), label=f"mean of {EPISODES} episodes")
    left.axhline(threshold, color="gray", linestyle="--", label="solved")
    left.set(xlabel="update", ylabel="return")
    left.legend(loc="lower right")
    angle, spin = np.meshgrid(np.linspace(-0.2, 0.2, 60), np.linspace(-1.5, 1.5, 60))
    at_rest = np.stack([0 * angle, 0 * angle, angle, spin], axis=-1, dtype=np.float32)
    push = to_host(policy(at_rest).p)[..., 1]
    bands = right.contourf(angle, spin, push, np.linspace(0, 1, 11), cmap="RdBu")
    figure.colorbar(bands, label="P(push right)")
    right.set(xlabel="pole angle (rad), with the cart at rest", ylabel="angular velocity (rad/s)")
    save(figure, args.out / "policy_gradient.png")


if __name__ == "__main__":
    main()
