"""Values that travel to workers with the user's code in them, under a key that any edit changes."""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opegym.benchmarks.config.labels import digest
from opegym.benchmarks.config.user_code import (
    CodePickler,
    RandomGenerator,
    file_hash,
    fingerprint,
    given_seed,
    pickled_as_code,
)
from opegym.core.errors import InputError, describe

PACKAGE = Path(__file__).parents[2]
BEHIND_RESULTS = (
    "core",
    "envs",
    "estimators",
    "benchmarks/config",
    "benchmarks/execution",
    "benchmarks/policies",
)


@cache
def source_key() -> str:
    """A hash of our own code behind an estimate, so that no record outlives an upgrade or an edit."""
    files = [file for folder in BEHIND_RESULTS for file in sorted((PACKAGE / folder).rglob("*.py"))]
    return digest([file.read_text("utf-8") for file in files])


@dataclass(frozen=True)
class Opened:
    """A payload's value, and the random generators inside it."""

    value: Any
    generators: list[RandomGenerator]
    given_seeds: list[int | None]

    def reseed(self, seed: int, only_unseeded: bool = False) -> None:
        """Make the generators' next numbers depend on `seed`, and not on what the worker did before."""
        for position, (generator, given) in enumerate(zip(self.generators, self.given_seeds, strict=True)):
            sequence = np.random.SeedSequence([seed, position, given or 0])
            if isinstance(generator, np.random.Generator):
                if given is None or not only_unseeded:
                    generator.bit_generator.state = type(generator.bit_generator)(sequence).state
            elif not only_unseeded:
                generator.seed(int(sequence.generate_state(1)[0]))


@dataclass(frozen=True)
class Payload:
    """A pickled value. Two with one key are the same."""

    key: str
    content: bytes = field(compare=False, repr=False)
    files: Mapping[str, str] = field(compare=False, repr=False)  # the hash of each file that it depends on
    is_users: bool = field(compare=False, repr=False)  # then it may depend on things that no hash sees

    def open(self) -> Opened:
        value, generators = pickle.loads(self.content)
        opened = Opened(value, generators, [given_seed(generator) for generator in generators])
        opened.reseed(0, only_unseeded=True)
        return opened


def pack(
    value: object,
    what: str,
    files: Iterable[Path] = (),
    is_object: bool = False,
    hash_file: Callable[[Path], str] = file_hash,
) -> Payload:
    """Pickle a value. The user's modules travel as code, since a worker may have no copy of them.

    Args:
        files: Those that the study names for it. Its key changes with them, and with its code's source files.
        is_object: Whether the study gave an object or a plug-in, which may come from a library.
        hash_file: May remember its answers, so that a large file is read once.
    """
    try:
        found = fingerprint(value)
        paths = sorted({*found.files, *files})
        is_built_in = bool(paths) and all(path.is_relative_to(PACKAGE) for path in paths)
        is_users = (found.has_user_code or is_object) and not is_built_in
        content = io.BytesIO()
        with pickled_as_code(found.modules):
            CodePickler(content).dump((value, found.generators if is_users else []))
    except Exception as error:
        raise InputError(f"{what} cannot be sent to a worker: {describe(error)}") from error
    hashes = {str(path): hash_file(path) for path in paths}
    return Payload(digest(found.hash, sorted(hashes.values())), content.getvalue(), hashes, is_users)
