"""Python commands as forks of a process that has done the imports, which take most of a short run's time.

A forked torchrun forks its ranks in turn, so parents, signals and exit statuses are the real ones. A fork
ends without Python's shutdown, so start a test of that, or of imports, afresh.
"""

import importlib
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from unittest import mock


def start_server(environment):
    """Unless it runs already."""
    multiprocessing.set_forkserver_preload(["tests.startup.preloaded"])
    with mock.patch.dict(os.environ, environment, clear=True):
        forkserver.ensure_running()


def can_fork(command):
    """A module or a script. Other flags, -c among them, are for tests of how Python starts."""
    return command[0] == sys.executable and (command[1] == "-m" or not command[1].startswith("-"))


class Forked:
    """What the tests and torchrun use of `subprocess.Popen`. `outputs` are the files for stdout and stderr."""

    def __init__(self, command, environment, cwd=".", outputs=(), imports=(), method="forkserver"):
        arguments = [str(part) for part in command[1:] if part != "-u"], environment, cwd, outputs, imports
        self._process = multiprocessing.get_context(method).Process(target=_become, args=arguments)
        self._process.start()
        self.command, self.pid = command, self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.command, timeout)
        return self.poll()


def _become(arguments, environment, cwd, outputs, imports):
    os.setsid()
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, 1):
        with open(path, "a") as file:
            os.dup2(file.fileno(), descriptor)
    _forget_parent(environment)
    script = None if arguments[0] == "-m" else arguments[0]
    first = [] if "PYTHONSAFEPATH" in environment else [os.path.abspath(os.path.dirname(script or ""))]
    sys.path[:] = [*first, *environment["PYTHONPATH"].split(os.pathsep), *sys.path]
    for name in ("sitecustomize", "tests.startup.sitecustomize"):
        sys.modules.pop(name, None)
    for name in ("sitecustomize", *imports):
        importlib.import_module(name)
    sys.argv = arguments if script else arguments[1:]
    if script:
        runpy.run_path(script, run_name="__main__")
    else:
        sys.modules.pop(arguments[1], None)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)


def _forget_parent(environment):
    """As an exec would."""
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.disable(logging.NOTSET)
    tempfile.tempdir = None
    os.environ.clear()
    os.environ.update(environment)
