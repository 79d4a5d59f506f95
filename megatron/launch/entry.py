"""The script that DeepSpeed's runners start on each host. Its argument is the encoded job.

It unpacks the user's environment, restarts Python under it, and then runs the job's module as a rank. It is run by
path, because DeepSpeed's Slurm runner cannot run a module, so `megatron` is imported only once `sys.path` is set.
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
_UNPACKED_FLAG = "--unpacked"
_HEARTBEAT_SECONDS = 2.0


def pack_environment(overrides: dict[str, str], defaults: dict[str, str]) -> str:
    """Encode variables as one value. The `overrides` replace a host's own, and `defaults` apply where it has none."""
    return base64.urlsafe_b64encode(zlib.compress(json.dumps([overrides, defaults]).encode())).decode()


def _unpack_environment() -> None:
    packed = os.environ.pop(PACKED_VARIABLE, "")
    if not packed:
        sys.exit("error: the launcher did not pass the job's environment on to this host. Check `launcher`.")
    overrides, defaults = json.loads(zlib.decompress(base64.urlsafe_b64decode(packed)))
    if not os.path.isdir(defaults.get("TMPDIR", "")):
        defaults.pop("TMPDIR", None)
    for name, value in defaults.items():
        host_value = os.environ.setdefault(name, value)
        if name in ("PATH", "LD_LIBRARY_PATH") and host_value != value:
            # The host may keep programs and drivers elsewhere.
            os.environ[name] = os.pathsep.join(filter(None, [value, host_value]))
    os.environ.update(overrides)


def main(encoded_job: str) -> None:
    """Run the job that `launch_on_hosts` encoded, as one of its ranks."""
    from megatron.launch.failures import REPORT_ON_STDOUT, REPORT_VARIABLE
    from megatron.launch.local import threads_per_rank
    from megatron.launch.ranks import RankInfo, current_rank

    job = json.loads(base64.urlsafe_b64decode(encoded_job))
    try:
        os.chdir(job["folder"])
    except OSError as error:
        sys.exit(f"error: {job['folder']}: {error.strerror}. Every host needs the folder in which the job is started.")
    os.environ.update(job["variables"], **{REPORT_VARIABLE: REPORT_ON_STDOUT})
    os.environ["TERM"] = "dumb"  # mpirun gives a rank a terminal, but the launcher passes on plain lines
    if job["world_size"] == 1:  # a lone srun task would not count as a rank, and would launch the job again
        os.environ.update(RankInfo(0, 0, 1, 1).variables())
    info = current_rank()
    if info is None:
        sys.exit("error: the launcher did not tell this process its rank. Check `launcher`.")
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(info.local_world_size)))
    threading.Thread(target=_send_heartbeats, args=[info.rank], daemon=True).start()
    sys.argv[1:] = job["argv"]
    runpy.run_module(job["module"], run_name="__main__", alter_sys=True)


def _send_heartbeats(rank: int) -> None:
    """Keep telling the launcher this rank's process id, and exit once the launcher has gone.

    ssh passes on no signals, so the launcher needs the id to send one, and a failed write is the only sign of its end.
    """
    from megatron.launch.failures import send_message

    try:
        while True:
            send_message(rank=rank, pid=os.getpid())
            time.sleep(_HEARTBEAT_SECONDS)
    except OSError:
        os._exit(1)


if __name__ == "__main__":
    if _UNPACKED_FLAG not in sys.argv:
        _unpack_environment()
        # Python and the dynamic linker read some variables only as they start.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], _UNPACKED_FLAG])
    # Python put this script's folder on the path. A checkout needs the package's parent there instead.
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    if Path(sysconfig.get_path("purelib")).resolve() != here.parents[1]:
        sys.path.insert(0, str(here.parents[1]))
    main(sys.argv[1])
