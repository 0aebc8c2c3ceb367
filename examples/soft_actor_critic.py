"""Learn to swing up Gymnasium's Pendulum by soft actor-critic, with a TanhNormal policy.

Prints the greedy policy's mean return over 100 fresh episodes, beside that of a controller that
knows the physics. Saves a picture of the learning curve and the policy.
"""

import chainer
import chainer.functions as F
import chainer.links as L
import gymnasium
import numpy as np
from _common import compare, parse_args, save, to_host
from matplotlib.figure import Figure

import chainprob
import chainprob.distributions as D
from chainprob.links import DistributionHead

TASK, STEPS, TORQUE = "Pendulum-v1", 200, 2.0
GAMES, HIDDEN, BATCH = 4, 64, 128
DISCOUNT, SMOOTHING, RATE, TARGET_ENTROPY = 0.98, 0.01, 0.002, -1.0
TYPICAL = np.float32([1, 1, 4])  # the size of the angle's cosine and sine, and of its velocity


def body() -> chainer.Sequential:
    return chainer.Sequential(L.Linear(HIDDEN), F.relu, L.Linear(HIDDEN), F.relu)


class Actor(chainer.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.body = body()
            self.head = DistributionHead(D.TanhNormal, [0], log_scale=[0], low=-TORQUE, high=TORQUE)
            self.log_temperature = chainer.Parameter(-1.0, ())

    def forward(self, states) -> D.Independent:
        return D.Independent(self.head(self.body(states)), 1)

    def explore(self, states) -> chainer.Variable:
        return self(states).sample()

    def greedy(self, states) -> chainer.Variable:
        return self(states).median


class Critics(chainer.ChainList):
    """Two estimates of an action's value. The lower one is trusted."""

    def __init__(self) -> None:
        super().__init__(*(body() + chainer.Sequential(L.Linear(1)) for _ in range(2)))

    def forward(self, states, actions) -> list[chainer.Variable]:
        x = F.concat([states, actions])
        return [critic(x)[:, 0] for critic in self]


def critic_loss(actor, critics, slow_critics, states, actions, rewards, following):
    with chainer.no_backprop_mode():
        choice, log_prob = actor(following).sample_and_log_prob()
        bonus = -F.exp(actor.log_temperature) * log_prob
        # An episode only ever runs out of time, so every state has a future.
        target = rewards + DISCOUNT * (F.minimum(*slow_critics(following, choice)) + bonus)
    return sum(F.mean((value - target) ** 2) for value in critics(states, actions))


def actor_loss(actor, critics, states):
    actions, log_prob = actor(states).sample_and_log_prob()
    temperature = F.exp(actor.log_temperature)
    gain = F.minimum(*critics(states, actions)) - temperature.array * log_prob
    # The temperature rises while the entropy is below its target.
    return -F.mean(gain) - actor.log_temperature * (log_prob.array.mean() + TARGET_ENTROPY)


def play(act, count: int, seed: int):
    """Yields the states, actions, rewards and next states at each step of ``count`` episodes."""
    games = gymnasium.make_vec(TASK, count, vectorization_mode="sync")
    state = games.reset(seed=seed)[0] / TYPICAL
    for _ in range(STEPS):
        action = act(state)
        seen, reward, *_ = games.step(action)
        yield state, action, reward.astype(np.float32), (state := seen / TYPICAL)
    games.close()


def by_physics(states: np.ndarray) -> np.ndarray:
    """Pump in the energy that it takes to stand upright, and then balance."""
    cos, sin, spin = (states * TYPICAL).T
    lacking = 15 * (1 - cos) - spin**2 / 2
    torque = np.where(cos > 0.85, -12 * sin - 2.5 * spin, lacking * np.sign(spin))
    return np.clip(torque, -TORQUE, TORQUE)[:, None]


def on_host(method, device):
    def act(states: np.ndarray) -> np.ndarray:
        with chainer.no_backprop_mode():
            return to_host(method(device.send(states)))

    return act


def train(actor: Actor, rounds: int) -> np.ndarray:
    """Returns the return of each episode, as (round, game)."""
    device, critics = actor.device, Critics().to_device(actor.device)
    blank = device.xp.zeros((1, 3), np.float32)
    critics(blank, actor.explore(blank))  # gives the layers their sizes
    slow_critics = critics.copy("copy")
    pairs = list(zip(slow_critics.params(), critics.params(), strict=True))
    update_actor, update_critics = (
        chainprob.jit_update(chainer.optimizers.Adam(RATE).setup(link), loss)
        for link, loss in ((actor, actor_loss), (critics, critic_loss))
    )
    explore = on_host(chainprob.jit(actor.explore), device)
    memory = [np.empty((rounds, STEPS, GAMES, *shape), "f") for shape in ([3], [1], [], [3])]
    rows = [part.reshape(-1, *part.shape[3:]) for part in memory]
    for turn in range(rounds):
        for step, seen in enumerate(play(explore, GAMES, np.random.randint(2**30))):
            for part, values in zip(memory, seen, strict=True):
                part[turn, step] = values
            for chosen in np.random.randint((turn * STEPS + step + 1) * GAMES, size=(GAMES, BATCH)):
                batch = device.send([part[chosen] for part in rows])
                update_critics(actor, critics, slow_critics, *batch)
                update_actor(actor, critics, batch[0])
                for slow, fast in pairs:
                    slow.array += SMOOTHING * (fast.array - slow.array)
        print(f"round {turn + 1:3}  mean return {memory[2][turn].sum(0).mean():.1f}", flush=True)
    return memory[2].sum(axis=1)


def main() -> None:
    args = parse_args(__doc__, rounds=15)
    actor = Actor().to_device(args.device)
    returns = train(actor, args.rounds)

    greedy, seed = on_host(actor.greedy, args.device), 2**30
    ours, theirs = (
        sum(rewards.mean() for _, _, rewards, _ in play(act, 100, seed))
        for act in (greedy, by_physics)
    )
    compare("mean return", ours, "energy control", theirs, 1)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = np.arange(1, args.rounds + 1) * GAMES * STEPS
    left.fill_between(steps, returns.min(axis=1), returns.max(axis=1), alpha=0.2, label="range")
    left.plot(steps, returns.mean(axis=1), label=f"mean of {GAMES} episodes")
    left.axhline(theirs, color="gray", linestyle="--", label="energy control")
    left.set(xlabel="steps played", ylabel="return")
    left.legend(loc="lower right")
    angle, spin = np.meshgrid(np.linspace(-np.pi, np.pi, 80), np.linspace(-8, 8, 80))
    states = np.stack([np.cos(angle), np.sin(angle), spin], axis=-1, dtype=np.float32) / TYPICAL
    torque = greedy(states.reshape(-1, 3)).reshape(angle.shape)
    bands = right.contourf(angle, spin, torque, np.linspace(-TORQUE, TORQUE, 11), cmap="RdBu")
    figure.colorbar(bands, label="greedy torque")
    right.set(xlabel="angle from upright (rad)", ylabel="angular velocity (rad/s)")
    save(figure, args.out / "soft_actor_critic.png")


if __name__ == "__main__":
    main()
