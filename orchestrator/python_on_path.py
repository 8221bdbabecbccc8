"""Run by Ray before a submitted job's command, whose shell may know another `python`, or none."""

import os
import sys
from pathlib import Path


def setup() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
