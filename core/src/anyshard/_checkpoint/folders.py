"""The step folders in a checkpoint directory: listing, committing and pruning them."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from anyshard._checkpoint import manifest
from anyshard._errors import CheckpointError
from anyshard._storage.disk import sync_folder


def is_checkpoint(folder: Path) -> bool:
    """Whether we wrote it, even if a file has been lost since."""
    if not folder.is_dir():
        return False
    if any(manifest.RANK_FILE.fullmatch(name) for name in os.listdir(folder)):
        return True
    try:
        with open(folder / manifest.NAME, "rb") as file:
            return manifest.FORMAT.encode() in file.read(256)
    except OSError:
        return False


def newest_in(directory: Path) -> Path | None:
    """The latest checkpoint in a directory, whatever its prefix."""
    matches = (re.fullmatch(r"([^.].*)-\d+", path.name, re.DOTALL) for path in directory.iterdir())
    series = {
        match[1]: steps
        for match in matches
        if match and (steps := Series(directory, match[1]).steps())
    }
    if len(series) > 1:
        raise CheckpointError(
            f"{directory} has several series: {sorted(series)}. Name one step's folder."
        )
    return next((steps[max(steps)] for steps in series.values()), None)


class Series:
    """The checkpoints with one prefix in one directory."""

    def __init__(self, directory: Path, prefix: str) -> None:
        self.directory, self._prefix = directory, prefix
        self.damaged: set[int] = set()
        """The steps that a load has passed over. They do not count as kept."""
        self._step = re.compile(rf"{re.escape(prefix)}-(\d+)(\.replaced)?")
        self._leftover = re.compile(rf"\.{re.escape(prefix)}-\d+\.[0-9a-f]{{16}}\.partial")

    def path(self, step: int) -> Path:
        return self.directory / f"{self._prefix}-{step:08d}"

    def steps(self) -> dict[int, Path]:
        """A `.replaced` folder stands in for a step whose second save was cut short."""
        found: dict[int, Path] = {}
        for path in sorted(self.directory.iterdir()) if self.directory.exists() else ():
            if (match := self._step.fullmatch(path.name)) and is_checkpoint(path):
                found.setdefault(int(match[1]), path)
        return found

    def begin(self, step: int) -> str:
        """Make a folder to write into, and give its name."""
        final = self.path(step)
        if (
            final.exists()
            and not is_checkpoint(final)
            and (final.is_file() or any(final.iterdir()))
        ):
            raise CheckpointError(
                f"{final} exists and is not a checkpoint. Move it, or change prefix."
            )
        for path in self.directory.iterdir():
            if self._leftover.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        staging = self._scratch(step)
        staging.mkdir()
        return staging.name

    def commit(self, staging: Path, step: int) -> None:
        final = self.path(step)
        replaced = final.with_name(f"{final.name}.replaced")
        sync_folder(staging)
        if is_checkpoint(final):
            self._discard(replaced, step)
            final.rename(replaced)
        staging.rename(final)
        self.damaged.discard(step)
        sync_folder(self.directory)
        if replaced.is_symlink():
            replaced.unlink()
        for path in replaced.iterdir() if replaced.exists() else ():
            # What the user put beside the step, such as a tokenizer.
            if path.name != manifest.NAME and not manifest.RANK_FILE.fullmatch(path.name):
                path.rename(final / path.name)
        self._discard(replaced, step)

    def prune(self, newest: int, keep: int) -> None:
        """Later steps belong to a run that was rewound, and are not ours to judge."""
        earlier = sorted((s, path) for s, path in self.steps().items() if s <= newest)
        oldest_kept = [step for step, _ in earlier if step not in self.damaged][-keep:][0]
        for step, path in earlier:
            if step < oldest_kept:
                self._discard(path, step)

    def _scratch(self, step: int) -> Path:
        return self.directory / f".{self.path(step).name}.{os.urandom(8).hex()}.partial"

    def _discard(self, path: Path, step: int) -> None:
        """Renamed first, so that a crash cannot leave half of a checkpoint under its name."""
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(self._scratch(step)), ignore_errors=True)
