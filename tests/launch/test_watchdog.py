"""The watchdog must not itself hang the rank that it watches."""

import subprocess
import sys

from tests.support.jobs import ROOT

# One of these thresholds starts a collection while the frames are being listed, with a threading.local to free.
LOOK_DURING_COLLECTIONS = """
import gc, threading
from megatron.launch.watchdog import current_frame

for threshold in range(1, 40):
    gc.collect()
    gc.set_threshold(threshold)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    assert current_frame(threading.get_ident()).f_code.co_name == "current_frame"
    assert gc.isenabled()
"""


def test_reading_a_threads_frame_survives_a_garbage_collection():
    subprocess.run([sys.executable, "-c", LOOK_DURING_COLLECTIONS], cwd=ROOT, check=True, timeout=60)
