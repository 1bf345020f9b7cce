"""Pools of threads that a module keeps."""

import subprocess
import sys

PROGRAM = """
import os, sys
from lorafleet_adapters.workers.threads import fork_safe_executor

pool = fork_safe_executor(1, "test")
pool.submit(int).result()
if not (child := os.fork()):
    sys.exit(pool.submit(int, "7").result(30))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert pool.submit(int, "8").result(30) == 8
"""


def test_a_pool_that_was_used_before_a_fork_works_on_both_sides_of_it():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
