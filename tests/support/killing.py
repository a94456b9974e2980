"""Runs `deploy-nms ARGUMENT...` again and again, and kills it at each step of its writing in turn.

Each run has a copy of ./start as its folder: ./killed-N, and last ./finished. The steps are the
moment before each change to that folder, and the middle of each file that is written.
"""

import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import typer

import deploy_nms.fusion.fusing
import deploy_nms.runtimes.engine  # noqa: F401 (imported once, for all the runs)
from deploy_nms.cli import app, main

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.chmod", "os.truncate", "shutil.rmtree"}


def _die_at(step, folder):
    steps = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in _CHANGES) or isinstance(arguments[0], int):
            return
        if not Path(os.fsdecode(arguments[0])).absolute().is_relative_to(folder):
            return
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        if writes and next(steps) == step:  # The system kills it as the file passes 100 bytes.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    sys.addaudithook(hook)


typer.main.get_command(app)  # It too imports much on first use.
for step in itertools.count():
    folder = Path(shutil.copytree("start", f"killed-{step}")).absolute()
    if os.fork() == 0:
        os.chdir(folder)
        _die_at(step, folder)
        main()
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if -status not in (signal.SIGKILL, signal.SIGXFSZ):
        folder.rename("finished")
        sys.exit(status)
