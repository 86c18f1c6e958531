"""The `mam-fsm` command."""

import gc
import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    """Run the command. However it ends, there is no traceback."""
    gc.disable()  # imports leave little garbage; `root` enables it once the command is loaded
    try:
        # Imported here, because Ctrl-C can come while click loads.
        from mam_fsm.cli.root import run

        run()
    except KeyboardInterrupt:
        # A shell goes on with its loop unless the command that it waits for dies of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGINT)
        sys.exit(128 + signal.SIGINT)
