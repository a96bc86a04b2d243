"""Python runs this as it starts, in each process that inherits the PYTHONPATH of `host_cuda.install`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
import host_cuda

del sys.path[0]
host_cuda.install()
