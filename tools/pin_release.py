"""Record what a release offers and what it saves, for tests/released to hold later commits to.

    python tools/pin_release.py tests/released/<commit>

Run it with the released chainprob installed, once, and never again for that release.
"""

import json
import pickle
import sys
from pathlib import Path

import chainer
import cloudpickle
import numpy as np

import chainprob
from chainprob import links

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import specimens
from support.cases import Case
from support.families import FAMILIES
from support.readings import read
from support.surface import surface

PROTOCOL = 4
POINTS = np.array([[0.3, 1.2, 0.7], [1.5, 0.4, 2.0]])
MATRICES = np.array([np.eye(2), [[2, 1], [1, 2]], [[1, 0], [0.6, 0.8]], [[2, 0], [1, 3]]])
CANDIDATES = np.array([*POINTS, [0, 1, 2], [0.25, 0.25, 0.5], np.log([0.25, 0.25, 0.5])])
CANDIDATES = np.array([*CANDIDATES, [-1, np.inf, -np.inf], [np.nan, 0, 1]])

OF_DISTRIBUTIONS = """
it.batch_shape; it.event_shape; it.has_rsample; it.params; it.log_prob(x); it.log_cdf(x);
it.survival_function(x); it.icdf(np.full(it.event_shape, 0.3)); it.mean; it.variance; it.mode;
it.entropy; gradients(it.log_prob(x), it); it.expand((2, *it.batch_shape))[1].log_prob(x);
np.isfinite(it.sample_and_log_prob(3, np.random.default_rng(0))[1].array)
"""
OF_TRANSFORMS = """
it(x); it.inverse(it(x)); it.log_det_jacobian(x); it.inv(it(x)); it.forward_shape(x.shape);
it.codomain.check(it(x)); it.bijective
"""
OF_CONSTRAINTS = "it.check(x); it.discrete; it.event_ndim"


def entry(it, x, expressions, dumps=pickle.dumps):
    """The pickle, and the value of every expression that the object can answer."""
    if isinstance(expressions, str):
        expressions = [part.strip() for part in expressions.split(";")]
    saved, readings = dumps(it, PROTOCOL), {}
    for expression in expressions:
        try:
            readings[expression] = read(expression, it, x)
        except NotImplementedError:
            continue
    return {"pickle": saved, "x": x, "readings": readings}


def distributions():
    made = {row.name: row.make(**Case(row, (2,)).leaves()) for row in FAMILIES}
    made |= {f"{name} (specimen)": make() for name, make in specimens.DISTRIBUTIONS.items()}
    for name, dist in made.items():
        x = dist.sample(3, np.random.default_rng(0)).array
        yield f"distribution: {name}", entry(dist, x, OF_DISTRIBUTIONS)
        if domain := getattr(dist, "domain", None):
            yield f"domain: {name}", entry(domain, np.array([x, x - 1.25]), OF_CONSTRAINTS)


def trained(name, folder):
    link = specimens.moved_on(specimens.LINKS[name]())
    chainer.serializers.save_npz(folder / "link.npz", link)
    if isinstance(link, links.DistributionHead):
        result = "it(x).log_prob(1)"
    elif isinstance(link, links.Trainable):
        result = "it().log_prob(np.full(it().event_shape, 0.5))"
    else:
        result = f"it{'.given([0.5])' * bool(link.context_size)}.forward_and_log_det(x)[1]"
    found = entry(link, POINTS, ["dict(it.namedparams())", result, f"gradients({result}, it)"])
    found["snapshot"] = (folder / "link.npz").read_bytes()
    (folder / "link.npz").unlink()
    return found


def saved_objects(folder):
    yield from distributions()
    for name, make in specimens.TRANSFORMS.items():
        yield f"transform: {name}", entry(make(), POINTS, OF_TRANSFORMS)
    for name, make in specimens.CONSTRAINTS.items():
        x = MATRICES if make().event_ndim == 2 else CANDIDATES
        yield f"constraint: {name}", entry(make(), x, OF_CONSTRAINTS)
    for name in specimens.LINKS:
        yield f"link: {name}", trained(name, folder)
    for name, (make, expressions) in specimens.OTHERS.items():
        yield f"other: {name}", entry(make(), None, expressions)
    expressions = "it.log_prob(x); it.mode; it[1].prob(x)"
    by_value = entry(specimens.notebook_family(), POINTS[..., None], expressions, cloudpickle.dumps)
    yield "other: a notebook's family", by_value | {"python": sys.version_info[:2]}


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    print("Pinning", Path(chainprob.__file__).parent)
    lines = [json.dumps(dict([item]), separators=",:")[1:-1] for item in surface().items()]
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "objects.pkl").write_bytes(pickle.dumps(dict(saved_objects(folder)), PROTOCOL))


if __name__ == "__main__":
    main()
