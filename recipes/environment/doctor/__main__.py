"""python -m doctor [--json] [--time-limit SECONDS]"""

import signal
import sys

from .report import main

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the probes are stopped
    sys.exit(main())
