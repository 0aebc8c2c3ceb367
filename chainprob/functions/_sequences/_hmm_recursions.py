"""The recursions of a hidden Markov model over ``k`` states.

``rows[s]`` gives the sequence's row in each input table. A table of transitions has one entry for
each move, or one for all of them.

Probabilities stay out of log space, which saves ``k * k`` exponentials a step. But a state whose
predicted probability is below ``TINY`` may owe it all to terms that underflowed, and later evidence
can make it the likeliest. That entry is redone exactly, and ``ahead`` keeps its logarithm: a
negative number, so the sign tells the two forms apart.
"""

from typing import Any

from chainprob.kernels.recursions import INF, exp, log, rarely, recursion, where

# Normalising by at least TINY magnifies what underflowed to 1e-208, which is nothing beside TINY.
TINY = 1e-100


@recursion
def forward(
    s: Any,
    rows: Any,
    start: Any,
    moves: Any,
    log_moves: Any,
    evidence: Any,
    ahead: Any,
    filtered: Any,
    total: Any,
    logs: Any,
    *,
    k: int,
) -> None:
    """Filter."""
    a = rows[s, 1]
    e = rows[s, 2]
    steps = evidence.shape[1]
    for j in range(k):
        ahead[s, 0, j] = start[rows[s, 0], j]
    log_prob = 0.0  # summing in total would make threads fight over its cache line
    for t in range(steps):
        shift = -INF
        for j in range(k):
            logs[s, j] = evidence[e, t, j] + where(ahead[s, t, j] < 0, ahead[s, t, j], 0.0)
            shift = where(logs[s, j] > shift, logs[s, j], shift)
        mass = 0.0
        for j in range(k):
            # The comparison keeps an impossible step, whose shift is -inf, free of NaN.
            logs[s, j] = where(logs[s, j] == shift, 0.0, logs[s, j] - shift)
            filtered[s, t, j] = exp(logs[s, j]) * where(ahead[s, t, j] < 0, 1.0, ahead[s, t, j])
            mass += filtered[s, t, j]
        log_mass = log(mass)
        log_prob += shift + log_mass
        scale = 1.0 / mass
        for j in range(k):
            filtered[s, t, j] *= scale
        if t + 1 < steps:
            move = min(t, moves.shape[1] - 1)
            for j in range(k):
                ahead[s, t + 1, j] = sum(filtered[s, t, i] * moves[a, move, i, j] for i in range(k))
            lost = sum(where(ahead[s, t + 1, j] < TINY, 1.0, 0.0) for j in range(k))
            if rarely(lost > 0):
                for i in range(k):
                    logs[s, i] += log(where(ahead[s, t, i] < 0, 1.0, ahead[s, t, i])) - log_mass
                for j in range(k):
                    if rarely(ahead[s, t + 1, j] < TINY):
                        peak = -INF
                        for i in range(k):
                            term = logs[s, i] + log_moves[a, move, i, j]
                            peak = where(term > peak, term, peak)
                        rest = sum(
                            exp(logs[s, i] + log_moves[a, move, i, j] - peak) for i in range(k)
                        )
                        exact = where(peak == -INF, -INF, peak + log(rest))
                        chance = ahead[s, t + 1, j]
                        ahead[s, t + 1, j] = where(chance < TINY, exact, chance)
    total[s] = log_prob


@recursion
def backward(
    s: Any,
    rows: Any,
    into: Any,
    log_moves: Any,
    evidence: Any,
    ahead: Any,
    filtered: Any,
    by_total: Any,
    by_ahead: Any,
    by_evidence: Any,
    pairs: Any,
    by_tiny_moves: Any,
    ratio: Any,
    logs: Any,
    *,
    k: int,
) -> None:
    """Pull back the gradients of the total and, if it has steps, of the log of ``ahead``.

    The gradient of a log-transition is ``moves * pairs + by_tiny_moves``. ``into`` is ``moves``,
    transposed. Those two arrays have no moves if that gradient is not wanted.
    """
    a = rows[s, 1]
    e = rows[s, 2]
    steps = evidence.shape[1]
    for j in range(k):
        by_evidence[s, steps - 1, j] = by_total[s] * filtered[s, steps - 1, j]
    for t in range(steps - 2, -1, -1):
        move = min(t, into.shape[1] - 1)
        direct = 0.0
        lost = 0.0
        for j in range(k):
            ratio[s, j] = by_evidence[s, t + 1, j]
        if by_ahead.shape[1] > 0:
            for j in range(k):
                ratio[s, j] += by_ahead[s, t + 1, j]
                direct += by_ahead[s, t + 1, j]
        for j in range(k):
            chance = ahead[s, t + 1, j]
            ratio[s, j] = where(chance < 0, 0.0, ratio[s, j] * (1.0 / chance))
            lost += where((chance < 0) & (chance > -INF), 1.0, 0.0)
        for i in range(k):
            by_evidence[s, t, i] = sum(ratio[s, j] * into[a, move, j, i] for j in range(k))
        for i in range(k):
            by_evidence[s, t, i] = filtered[s, t, i] * (by_evidence[s, t, i] - direct)
        if pairs.shape[1] > 0:
            for i in range(k):
                for j in range(k):
                    pairs[s, move, i, j] += filtered[s, t, i] * ratio[s, j]
        if rarely(lost > 0):
            peak = -INF
            for i in range(k):
                log_ahead = where(ahead[s, t, i] < 0, ahead[s, t, i], log(ahead[s, t, i]))
                logs[s, i] = log_ahead + evidence[e, t, i]
                peak = where(logs[s, i] > peak, logs[s, i], peak)
            log_mass = log(sum(exp(logs[s, i] - peak) for i in range(k)))
            for j in range(k):
                chance = ahead[s, t + 1, j]
                tiny = (chance < 0) & (chance > -INF)
                if rarely(tiny):
                    pull = by_evidence[s, t + 1, j]
                    if by_ahead.shape[1] > 0:
                        pull = pull + by_ahead[s, t + 1, j]
                    for i in range(k):
                        joint = (logs[s, i] - peak) - log_mass + log_moves[a, move, i, j]
                        share = where(tiny, pull * exp(joint - chance), 0.0)
                        by_evidence[s, t, i] += share
                        if pairs.shape[1] > 0:
                            by_tiny_moves[s, move, i, j] += share


@recursion
def viterbi(
    s: Any,
    rows: Any,
    start: Any,
    log_moves: Any,
    evidence: Any,
    lengths: Any,
    path: Any,
    origin: Any,
    best: Any,
    *,
    k: int,
) -> None:
    """The likeliest path through the first ``lengths`` steps. Ties go to the lower state."""
    a = rows[s, 1]
    e = rows[s, 2]
    length = lengths[rows[s, 3]]
    steps = evidence.shape[1]
    for j in range(k):
        best[s, 0, j] = start[rows[s, 0], j] + evidence[e, 0, j]
    for t in range(1, steps):
        move = min(t - 1, log_moves.shape[1] - 1)
        for j in range(k):
            peak = -INF
            source = 0
            for i in range(k):
                score = best[s, 0, i] + log_moves[a, move, i, j]
                source = where(score > peak, i, source)
                peak = where(score > peak, score, peak)
            origin[s, t, j] = where(t < length, source, j)
            best[s, 1, j] = where(t < length, peak + evidence[e, t, j], best[s, 0, j])
        for j in range(k):
            best[s, 0, j] = best[s, 1, j]
    state = 0
    for j in range(k):
        state = where(best[s, 0, j] > best[s, 0, state], j, state)
    for t in range(steps - 1, -1, -1):
        path[s, t] = where(t < length, state, -1)
        state = origin[s, t, state]


@recursion
def sample_backwards(
    s: Any, rows: Any, logit: Any, log_moves: Any, uniform: Any, path: Any, weights: Any, *, k: int
) -> None:
    """Draw each state from its filtered ``logit``, given the state after it."""
    steps = logit.shape[1]
    for t in range(steps - 1, -1, -1):
        peak = -INF
        for i in range(k):
            weights[s, i] = logit[rows[s, 0], t, i]
            if t + 1 < steps:
                move = min(t, log_moves.shape[1] - 1)
                weights[s, i] += log_moves[rows[s, 1], move, i, path[s, t + 1]]
            peak = where(weights[s, i] > peak, weights[s, i], peak)
        for i in range(k):
            weights[s, i] = exp(weights[s, i] - peak)
        left = uniform[s, t] * sum(weights[s, i] for i in range(k))
        state = 0
        for i in range(k):
            state = where((left >= 0) & (weights[s, i] > 0), i, state)
            left = left - weights[s, i]
        path[s, t] = state
