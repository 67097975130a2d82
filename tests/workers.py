"""The body of the processes that test_processes.py starts."""

import os
import signal
import sys

import torch

from vlprompt.cli.main import main


def run_command(words, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it ignored
    torch.set_num_threads(1)
    sys.exit(main(words))
