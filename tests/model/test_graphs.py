import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.compiled
def test_in_every_layout_all_blocks_share_one_graph_that_never_waits_for_the_device():
    output = subprocess.check_output(
        [sys.executable, Path(__file__).parents[1] / "support" / "count_graphs.py"], text=True
    )
    counts = json.loads(output.splitlines()[-1])
    assert len(counts) == 5
    assert counts == {name: {"graphs": 1, "waits": 0} for name in counts}
