"""Stubs for the slow stages of a command whose results few tests read."""

from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from unittest.mock import patch

from markupsafe import Markup

_STUBS = {
    "accurate_rcnn.engine.run.calibrate_run": lambda *_: None,
    "accurate_rcnn.report.plots._render_svg": lambda _: Markup("<svg></svg>"),
    "torch.fx.config.do_not_emit_stack_traces": True,
}
_ORIGINALS = {target: resolve_name(target) for target in _STUBS}


@contextmanager
def _patch_targets(values):
    with ExitStack() as stack:
        for target, value in values.items():
            stack.enter_context(patch(target, value))
        yield


def skip_slow_stages():
    """Return a context without int8 calibration, plot rendering and an export's stack traces."""
    return _patch_targets(_STUBS)


def enable_slow_stages():
    """Return a context that undoes `skip_slow_stages`."""
    return _patch_targets(_ORIGINALS)


def enable_calibration():
    """Return a context that undoes `skip_slow_stages` only for int8 calibration."""
    target = "accurate_rcnn.engine.run.calibrate_run"
    return patch(target, _ORIGINALS[target])
