"""Run the package of the same name, which lies beside this file: python doctor.py [--json]"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    runpy.run_module("doctor", run_name="__main__")
