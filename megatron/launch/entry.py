"""The script that DeepSpeed's runners start on each host. Its argument is the encoded job.

It is run by path, because DeepSpeed's Slurm runner cannot run a module.
"""

import base64
import json
import os
import runpy
import sys
import sysconfig
import threading
import time
import zlib
from pathlib import Path

PACKED_VARIABLE = "DEEPY_PACKED_ENVIRONMENT"
_UNPACKED = "--unpacked"
_ALIVE_SECONDS = 2.0


def pack(imposed: dict[str, str], offered: dict[str, str]) -> str:
    """The `imposed` variables replace a host's own. The `offered` ones hold only where it has none."""
    return base64.urlsafe_b64encode(zlib.compress(json.dumps([imposed, offered]).encode())).decode()


def _unpack() -> None:
    if not (packed := os.environ.pop(PACKED_VARIABLE, "")):
        sys.exit("error: the launcher did not pass the job's environment on to this host. Check `launcher`.")
    imposed, offered = json.loads(zlib.decompress(base64.urlsafe_b64decode(packed)))
    if not os.path.isdir(offered.get("TMPDIR", "")):
        offered.pop("TMPDIR", None)
    for name, value in offered.items():
        hosts_value = os.environ.setdefault(name, value)
        if name in ("PATH", "LD_LIBRARY_PATH") and hosts_value != value:
            # The host may keep programs and drivers elsewhere.
            os.environ[name] = os.pathsep.join(filter(None, [value, hosts_value]))
    os.environ.update(imposed)


def main(encoded: str) -> None:
    from megatron.launch.failures import REPORT_ON_STDOUT, REPORT_VARIABLE
    from megatron.launch.local import threads_per_rank
    from megatron.launch.ranks import RankInfo, current_rank

    job = json.loads(base64.urlsafe_b64decode(encoded))
    try:
        os.chdir(job["folder"])
    except OSError as error:
        sys.exit(f"error: {job['folder']}: {error.strerror}. Every host needs the folder in which the job is started.")
    os.environ.update(job["variables"], **{REPORT_VARIABLE: REPORT_ON_STDOUT})
    os.environ["TERM"] = "dumb"  # mpirun gives a rank a terminal, but the launcher passes on plain lines
    if job["world_size"] == 1:  # a lone srun task would not count as a rank, and would launch the job again
        os.environ.update(RankInfo(0, 0, 1, 1).variables())
    if (info := current_rank()) is None:
        sys.exit("error: the launcher did not tell this process its rank. Check `launcher`.")
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(info.local_world_size)))
    threading.Thread(target=_stay_in_touch, args=[info.rank], daemon=True).start()
    sys.argv[1:] = job["argv"]
    runpy.run_module(job["module"], run_name="__main__", alter_sys=True)


def _stay_in_touch(rank: int) -> None:
    """ssh passes on no signals. So the launcher learns whom to signal, and the rank ends once nobody listens."""
    from megatron.launch.failures import send_message

    try:
        while True:
            send_message(rank=rank, pid=os.getpid())
            time.sleep(_ALIVE_SECONDS)
    except OSError:
        os._exit(1)


if __name__ == "__main__":
    if _UNPACKED not in sys.argv:
        _unpack()
        # Python and the dynamic linker read some variables only as they start.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], _UNPACKED])
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    if Path(sysconfig.get_path("purelib")).resolve() != here.parents[1]:
        sys.path.insert(0, str(here.parents[1]))
    main(sys.argv[1])
