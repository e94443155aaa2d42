"""The files of a run, and the checks that prevent overwriting them."""

import shutil
from pathlib import Path

from ..checkpoint.sources import BEST_NAME, FINAL_NAME, POINTER_NAME, list_periodic_checkpoints
from ..data.records import Record
from ..data.splits.holdout import SPLIT_NAME, write_split_file
from ..errors import UserError
from ..utils.files import atomic_write, write_text
from ..utils.log import logger
from ..utils.output_directory import LOG_NAMES, REPORT_NAMES, RUN_NAMES, claim_paths


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.report = self.path / "report.html"
        self.final = self.path / FINAL_NAME
        self.best = self.path / BEST_NAME
        self._pointer = self.path / POINTER_NAME
        self._split = self.path / SPLIT_NAME

    def get_periodic_path(self, iteration: int) -> Path:
        return self.path / f"model_{iteration:07d}.pth"

    def find_last_checkpoint(self) -> Path | None:
        if self._pointer.is_file():
            return self.path / self._pointer.read_text().strip()
        if self.final.is_file():
            return self.final
        # The run may have been killed between its first checkpoint and the pointer to it.
        return max(list_periodic_checkpoints(self.path), default=None)

    def require_last_checkpoint(self) -> Path:
        if (path := self.find_last_checkpoint()) is None:
            has_model = self.best.exists()
            advice = "choose another output directory" if has_model else "leave out --resume"
            raise UserError(
                f"There is nothing to resume: {self.path} has no checkpoint with the optimizer's "
                f"state. To start a run, {advice}."
            )
        return path

    def set_last_checkpoint(self, checkpoint_path: Path, keep_count: int) -> None:
        """Point to `checkpoint_path`, and then delete all but `keep_count` periodic checkpoints."""
        write_text(self._pointer, checkpoint_path.name)
        if keep_count:
            earlier_paths = [
                path for path in list_periodic_checkpoints(self.path) if path != checkpoint_path
            ]
            for path in earlier_paths[: max(len(earlier_paths) - keep_count + 1, 0)]:
                path.unlink()

    def contains_run(self) -> bool:
        return self.find_last_checkpoint() is not None or self.best.exists()

    def check_start(self, resume: bool) -> None:
        """Raise a UserError if starting would overwrite a run, or hide that its state is lost."""
        if resume:
            if self.best.exists() or (self.metrics.is_file() and self.metrics.stat().st_size):
                self.require_last_checkpoint()
        elif self.final.exists():
            raise UserError(
                f"{self.path} holds a finished run, which is never overwritten. "
                "Choose another output directory."
            )
        elif self.contains_run():
            raise UserError(
                f"{self.path} holds an unfinished run. Add --resume to continue it, "
                "or choose another output directory."
            )

    def claim_files(self, resume: bool) -> None:
        """Raise a UserError if the run would overwrite a file of the user's."""
        claim_paths(self.path, [*RUN_NAMES, self.metrics.name], may_exist=resume)
        claim_paths(self.path, LOG_NAMES, may_exist=True)  # a job script may have opened log.txt

    def write_held_out(self, records: list[Record]) -> None:
        if records:
            claim_paths(self.path, [self._split.name], may_exist=self.contains_run())
            write_split_file(self.path, records)

    def clear_failed_start(self) -> None:
        """Delete the metrics, event files and split of a run that reached no checkpoint."""
        if self.metrics.exists():  # otherwise any event files are another program's
            for path in self.path.glob("events.out.tfevents.*"):
                path.unlink()
        self.metrics.unlink(missing_ok=True)
        self._split.unlink(missing_ok=True)

    def archive_final(self, step_count: int) -> None:
        """Keep the final model and the report of a run of `step_count` steps that is extended."""
        ending = f"_{step_count}_steps"
        archived_path = self.final.with_stem(self.final.stem + ending)
        with self.final.open("rb") as source, atomic_write(archived_path, "wb") as destination:
            shutil.copyfileobj(source, destination)
        for path in (self.path / name for name in REPORT_NAMES):
            if path.exists():
                new_path = path.with_stem(path.stem + ending)
                claim_paths(self.path, [new_path.name])
                path.replace(new_path)
        logger.info(f"Training further. The earlier final model is kept as {archived_path}")


def get_evaluation_directory(output_directory: Path) -> Path:
    """Return where `evaluate` writes, so that a run's own report stays."""
    is_run = RunDirectory(output_directory).contains_run()
    return output_directory / "evaluation" if is_run else output_directory
