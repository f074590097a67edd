"""The `scdimred` command in a process of its own."""

import subprocess
import sys


def scdimred(*words):
    """Returns what it printed."""
    command = [sys.executable, "-m", "scdimred", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
