"""What the Python tests share.

`reference` is the verbs in plain NumPy, `harness` runs a rank's function on global NumPy arrays,
`launch` starts jobs of several processes, `shared_job` lets several tests share one such job, and
`rerun` repeats the contract suite on another back end or in several processes.
"""

import os
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
ROOT = TESTS.parent
#: Whether to run the long forms, as `make test-processes` and its like do.
WHOLE = bool(os.environ.get("MOEWAY_TEST_FULL"))


def python_path():
    """The `PYTHONPATH` with which another process can import the tests."""
    return os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
