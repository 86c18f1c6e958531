"""Whole programs. A child's peak memory starts at its parent's, so this parent stays small."""

import os
import subprocess
import sys
import time


class Python:
    def measure(self, *args):
        """Return the seconds until the first output and until the end, and the peak in MB."""
        start = time.monotonic()
        with subprocess.Popen([sys.executable, *args], stdout=subprocess.PIPE) as process:
            process.stdout.read(1)
            first = time.monotonic() - start
            while process.stdout.read(1 << 16):
                pass
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, args
        unit = 1 if sys.platform == "darwin" else 1024
        return first, time.monotonic() - start, usage.ru_maxrss * unit / 1e6
