import time

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage
from tqdm import tqdm

from ...utils.log import logger

_SECONDS_BETWEEN_LINES = 30


class Progress(HookBase):
    """Shows the losses and the remaining time in a bar, or periodically logs them."""

    def before_train(self) -> None:
        trainer = self.trainer
        self.bar = tqdm(
            total=trainer.max_iter,
            initial=trainer.start_iter,
            disable=None,
            leave=False,
            dynamic_ncols=True,
            smoothing=0,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total} [{remaining} left{postfix}]",
        )
        self.started = self.last_line = time.monotonic()

    def after_step(self) -> None:
        trainer, now = self.trainer, time.monotonic()
        done, budget = trainer.iter + 1, trainer.budget
        total = done + int(budget.remaining_step_count) if budget else trainer.max_iter
        if not self.bar.disable:
            self.bar.total = total
            self.bar.set_postfix_str(_format_losses(trainer.storage), refresh=False)
            self.bar.update()
        elif now - self.last_line > _SECONDS_BETWEEN_LINES:
            self.last_line = now
            left = (now - self.started) / (done - trainer.start_iter) * (total - done)
            left = max(budget.remaining_seconds, 0) if budget else left
            logger.info(
                f"step {done}/{total}, {tqdm.format_interval(left)} left, "
                f"{_format_losses(trainer.storage)}"
            )

    def after_train(self) -> None:
        self.bar.close()


def _format_losses(storage: EventStorage) -> str:
    histories = storage.histories()
    recent = {name: x.median(20) for name, x in histories.items() if name.startswith("loss_")}
    terms = " ".join(f"{name.removeprefix('loss_')} {value:.2f}" for name, value in recent.items())
    return f"loss {sum(recent.values()):.3f} ({terms})"
