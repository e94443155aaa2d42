"""Runs a script or a module in a fork of a server that has already imported torch."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers import HAS_CUDA, ROOT, start_python
from stages import skip_slow_stages

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["accurate_rcnn.api", "accurate_rcnn.engine.run", "forking"])


def _run_main(words, output_path):
    os.setsid()
    os.chdir(ROOT)
    with open(output_path, "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    with skip_slow_stages():
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")


class _ForkedProcess:
    """Has the members of `subprocess.Popen` that the tests use."""

    def __init__(self, words):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = _CONTEXT.Process(target=_run_main, args=(words, self._output.name))
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            self._process.kill()  # or pytest would wait for it at exit
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        with self._output:
            return Path(self._output.name).read_text(), None


def start_forked_python(*words):
    """`start_python` for a test that depends on neither the imports nor the environment."""
    # CUDA cannot be initialized in a fork of a process that has queried it.
    return start_python(*words) if HAS_CUDA else _ForkedProcess(list(map(str, words)))


def run_forked_python(*words):
    process = start_forked_python(*words)
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    return output
