"""The two names that ``chainer.testing`` uses from ``pkg_resources``, which setuptools dropped."""

from importlib import metadata

from packaging.requirements import Requirement


class ResolutionError(Exception):
    """A requirement is not met."""


class WorkingSet:
    """The installed distributions."""

    def require(self, *requirements: str) -> None:
        """Raise :class:`ResolutionError` unless every requirement, like ``"numpy>=2"``, is met."""
        for requirement in map(Requirement, requirements):
            if requirement.marker is not None and not requirement.marker.evaluate():
                continue
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError as error:
                raise ResolutionError(f"{requirement.name} is not installed") from error
            if not requirement.specifier.contains(version, prereleases=True):
                raise ResolutionError(f"{requirement} is not met by version {version}")
