"""Jobs that tests run in real processes, and end at a chosen point."""

import itertools
import os
import signal
import time
from pathlib import Path

import kdcache
from tests.support import build


def _signal_at(number, count):
    calls = itertools.count(1)

    def step():
        if next(calls) == count:
            os.kill(os.getpid(), number)

    return step


def build_killed_at_sync(images, out, options, count):
    """A sync comes just before each rename and just after it."""
    sync, step = os.fsync, _signal_at(signal.SIGKILL, count)
    os.fsync = lambda descriptor: (step(), sync(descriptor))
    build(images, out, **options)


def build_waiting_at_first_commit(images, out, options, flag):
    sync = os.fsync

    def wait(descriptor):
        if Path(out, "commits", "0.json.partial").exists():
            Path(flag).touch()
            time.sleep(60)
        sync(descriptor)

    os.fsync = wait
    build(images, out, **options)


def distill_signalled_at_step(cache, student, out, options, number, count):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.set_num_threads(1)
    step = _signal_at(number, count)
    # The short runs that choose its settings come before its folder is written.
    register_optimizer_step_post_hook(lambda *_: Path(out, "config.json").exists() and step())
    kdcache.distill(cache, student, out, **options)


def loss_that_kills_rank_1(student, teacher):
    """Only while the file that KILL_FLAG names exists, and once there is a checkpoint."""
    flag = Path(os.environ["KILL_FLAG"])
    if os.environ["RANK"] == "1" and flag.exists() and Path(flag.read_text()).exists():
        flag.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return kdcache.losses.kd(student, teacher)
