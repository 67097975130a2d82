"""Runs commands in real processes, forked from one that has already imported torch."""

import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch

from vlprompt.cli.main import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["vlprompt.runs.dispatch", "timm"])


def start(words, before=None, **environment):
    """`before` is called in the new process."""
    arguments = ([str(word) for word in words], Path.cwd(), os.environ | environment, before)
    process = FORKS.Process(target=_run, args=arguments)
    process.start()
    return process


def finish(process):
    process.join(200)
    process.kill()
    return process.exitcode


def wait_for(folder, pattern):
    deadline = time.monotonic() + 120
    while not list(folder.glob(pattern)):
        assert time.monotonic() < deadline, f"no {pattern}"
        time.sleep(0.005)


def cap_memory(megabytes):
    """At that much more than this process now has."""
    now = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (now + megabytes * 2**20,) * 2)
    _keep_errors()


def cap_files(size):
    """No file can grow past `size` bytes, as if the disk filled up there."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    _keep_errors()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def close_output():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    sys.stdout = os.fdopen(1, "w", closefd=False)


def die_in_write(number):
    """SIGKILL comes between writing that file and giving it its name. Timing alone would seldom hit this."""
    left = iter(range(number))
    os.fsync = lambda file: next(left, None) is None and os.kill(os.getpid(), signal.SIGKILL)


def _keep_errors():
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)


def _run(words, folder, environment, before):
    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it ignored
    torch.set_num_threads(1)
    if before:
        before()
    sys.exit(main(words))
