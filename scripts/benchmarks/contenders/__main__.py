"""Runs one contender in its own process. It reads a pickled task, and overwrites the file with the result."""

import pickle
import sys
from importlib import import_module
from pathlib import Path

module, device, file = sys.argv[1:]
task = pickle.loads(Path(file).read_bytes())
result = import_module(f"{__package__}.{module}").measure(task, device)
Path(file).write_bytes(pickle.dumps(result))
