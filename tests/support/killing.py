"""Runs `deploy-nms` again and again, and kills it at each step of its writing in turn.

Each line of input is a JSON list of a folder and the arguments, and gets an exit status.
Each run has a copy of that folder, beside it: `finished`, then `killed-N`. The steps are the moment
before each change to the copy, and the middle of each file that is written.
"""

import io
import itertools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

from typer.main import get_command

from deploy_nms.cli import app
from deploy_nms.runtimes import engine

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


def _build_once():
    """TensorRT writes nothing to the folder, and would take most of each run."""
    build, plans = engine.serialized_engine, []

    def remembered(*arguments):
        plans[:] = plans or [bytes(build(*arguments))]
        return plans[0]

    engine.serialized_engine = remembered


def _kill_at_each_step(start, arguments):
    def enter_copy(name):
        os.chdir(shutil.copytree(start, start.with_name(name)))
        return Path.cwd()

    enter_copy("finished")
    command(arguments, standalone_mode=False)  # Here, so that the others inherit its imports.
    for step in itertools.count():
        folder = enter_copy(f"killed-{step}")
        if os.fork() == 0:
            _die_at(step, folder)
            command(arguments, standalone_mode=False)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if -status not in (signal.SIGKILL, signal.SIGXFSZ):
            break
    shutil.rmtree(folder)  # That run had no step left to die at.
    return status


_build_once()
command = get_command(app)
answers, sys.stdout = sys.stdout, io.StringIO()
for line in sys.stdin:
    start, *arguments = json.loads(line)
    print(_kill_at_each_step(Path(start), arguments), file=answers, flush=True)
