import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from kdcache import KdcacheError, processes
from kdcache.processes import Crew

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
BAD, SLOW, FATAL = 1000, 1001, 1002
ORPHANING = """
import os, numpy as np
from kdcache.processes import Crew
crew = Crew(lambda number: {"x": np.array(number)})
print(crew.fill({"x": np.zeros(3)}, [1, 2, 3]), flush=True)
os.kill(os.getpid(), 9)
"""


def row(number):
    if number == BAD:
        raise KdcacheError("It has changed.")
    if number == SLOW:
        time.sleep(0.3)
    if number == FATAL:
        os.kill(os.getpid(), signal.SIGKILL)
    return {"number": np.full(3, number), "maker": np.array(os.getpid())}


def filled(crew, numbers):
    arrays = {"number": np.zeros((len(numbers), 3), int), "maker": np.zeros(len(numbers), int)}
    return arrays if crew.fill(arrays, list(numbers)) else None


@pytest.fixture(autouse=True)
def three_processes_that_end(monkeypatch):
    monkeypatch.setattr(processes, "core_count", lambda: 4)
    others = set(multiprocessing.active_children())
    yield
    deadline = time.monotonic() + 30
    while set(multiprocessing.active_children()) - others:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_rows_come_in_order_from_other_processes():
    crew = Crew(row)
    for numbers in ([SLOW, *range(202, 0, -1)], [7]):
        arrays = filled(crew, numbers)
        assert (numbers == arrays["number"].T).all() and os.getpid() not in arrays["maker"]
    assert filled(pickle.loads(pickle.dumps(crew)), [5])["number"].tolist() == [[5, 5, 5]]


def test_an_error_reaches_the_caller_and_leaves_nothing_in_later_rows():
    crew = Crew(row)
    with pytest.raises(KdcacheError, match="has changed"):
        filled(crew, [BAD, 0, 0, 0, SLOW, 0, 0, 0])
    numbers = [1, 2, SLOW, SLOW, 5, 6, 7, 8]
    assert (numbers == filled(crew, numbers)["number"].T).all()
    crew._pool.shutdown()  # the error's traceback still holds the crew


def test_the_caller_takes_over_from_a_killed_process():
    crew = Crew(row)
    assert filled(crew, [1, FATAL, *range(50)]) is None
    assert filled(crew, [1]) is None


def test_the_caller_takes_over_if_only_some_can_be_forked(monkeypatch):
    forks, fork = [], os.fork

    def only_once():
        if forks:
            raise BlockingIOError("Resource temporarily unavailable")
        forks.append(1)
        return fork()

    monkeypatch.setattr(os, "fork", only_once)
    assert filled(Crew(row), [1]) is None


def test_no_process_outlives_a_killed_parent():
    # The output ends only when every process that inherited it has.
    done = subprocess.run([sys.executable, "-c", ORPHANING], capture_output=True, timeout=120)
    assert (done.stdout, done.returncode) == (b"True\n", -signal.SIGKILL)
