"""The launchers and the watchdog, on real processes that stand in for training ranks."""

import base64
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from megatron.launch.local import STOPPING_NOTICE
from megatron.launch.remote import EnvironmentSender
from megatron.messages import UserError
from tests.support.jobs import PDSH, ROOT, SSH, free_port, jobs  # noqa: F401

# ruff: noqa: F811

NETWORK = {"NCCL_SOCKET_IFNAME": "^lo,docker0", "GLOO_SOCKET_IFNAME": "ib0,ib1", "NCCL_DEBUG_FILE": "log %n.%p"}
USERS_OWN = {
    **NETWORK,
    **dict.fromkeys(["AWS_PROFILE", "HF_HUB_CACHE", "FI_PROVIDER", "COMET_START_ONLINE", "MY_OWN"], "a 'b' $c\né"),
    **dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "MLFLOW_TRACKING_PASSWORD", "PYTHON_INDEX_KEY"], "hush"),
}


def assert_no_secret_shows(jobs):
    """Not even encoded."""
    for word in {word for process in jobs.alive() for word in process.cmdline()}:
        assert "hush" not in word
        for piece in re.findall(r"[\w-]{40,}", word):
            decoded = base64.urlsafe_b64decode(piece[: len(piece) // 4 * 4])
            assert b"hush" not in decoded and not decoded.startswith(b"x\x9c")  # zlib's first bytes


def start(jobs, *arguments, variables=None, **settings):
    return jobs.start(
        "-m", "tests.support.stand_in_job", jobs.folder, json.dumps(settings), *arguments, **(variables or {})
    )


def start_local(jobs, **settings):
    return start(jobs, launch={"num_gpus": 3}, **settings)


def start_bare(jobs, **settings):
    """Three ranks with no launcher to end them, as on three nodes."""
    shared = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1"}
    return [start(jobs, variables={"RANK": rank, **shared}, **settings) for rank in range(3)]


def ready(jobs, count=3):
    files = [jobs.folder / f"ready{rank}" for rank in range(count)]
    jobs.wait_until(lambda: all(file.exists() for file in files))
    return [json.loads(file.read_text()) for file in files]


def order(jobs, rank, action):
    (jobs.folder / f"do{rank}").write_text(action)


def saved(jobs):
    return [file.read_text() for file in jobs.folder.glob("saved?")]


@pytest.mark.usefixtures("heeded_hangups")
@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGTERM, 4), (signal.SIGUSR1, 0), (signal.SIGHUP, 0)])
def test_a_stop_signal_gives_all_ranks_time_to_save(jobs, monkeypatch, number, seconds):
    monkeypatch.delenv("OMP_NUM_THREADS")
    supervisor = start_local(jobs, saving_seconds=seconds, lingering_seconds=0.7, worker=True)
    environments = [facts["environment"] for facts in ready(jobs)]
    assert [(e["RANK"], e["LOCAL_RANK"], e["WORLD_SIZE"]) for e in environments] == [(r, r, "3") for r in "012"]
    assert {e["OMP_NUM_THREADS"] for e in environments} == {str(max(1, len(os.sched_getaffinity(0)) // 3))}
    supervisor.send_signal(number)
    assert jobs.finish(supervisor) == [0]
    assert len(saved(jobs)) == 3
    assert jobs.output() == ""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_rank_outlives_the_supervisor(jobs, number, status):
    supervisor = start_local(jobs, worker=True)
    os.kill(ready(jobs)[1]["pid"], signal.SIGSTOP)
    supervisor.send_signal(number)
    if number == signal.SIGINT:
        jobs.wait_until(lambda: "Press Ctrl-C again" in jobs.output())
        supervisor.send_signal(number)
    assert jobs.finish(supervisor, seconds=30) == [status]
    assert jobs.output() in ("", f"note: {STOPPING_NOTICE}\n") and not saved(jobs)


def test_ctrl_c_lets_all_ranks_save(jobs):
    supervisor = start_local(jobs)
    ready(jobs)
    supervisor.send_signal(signal.SIGINT)
    assert jobs.finish(supervisor) == [130]
    assert len(saved(jobs)) == 3


def test_a_suspended_job_goes_on_without_a_timeout(jobs):
    supervisor = start_local(jobs, timeout=4)
    ranks = [psutil.Process(facts["pid"]) for facts in ready(jobs)]
    supervisor.send_signal(signal.SIGTSTP)
    jobs.wait_until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
    time.sleep(5)
    supervisor.send_signal(signal.SIGCONT)
    time.sleep(1)
    supervisor.terminate()
    assert jobs.finish(supervisor) == [0]
    assert len(saved(jobs)) == 3


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        ("raise", 1, "error: rank 2 failed.\nTraceback"),
        ("exit", 7, "error: rank 2 exited with status 7."),
        ("kill", 137, "error: rank 2 was ended by signal 9"),
    ],
)
def test_the_supervisor_shows_the_first_failure_and_not_the_secondary_ones(jobs, action, status, message):
    supervisor = start_local(jobs, worker=True)
    pid = ready(jobs)[2]["pid"]
    os.kill(pid, signal.SIGKILL) if action == "kill" else order(jobs, 2, action)
    order(jobs, 0, "lose contact")
    assert jobs.finish(supervisor, seconds=30) == [status]
    assert jobs.output().startswith(message)
    assert jobs.output().count("error:") == 1


def test_a_mistake_that_all_ranks_find_is_shown_once(jobs):
    for rank in range(3):
        order(jobs, rank, "mistake")
    assert jobs.finish(start_local(jobs)) == [1]
    assert jobs.output() == "error: data.bin is missing\n"


def test_a_hang_names_the_rank_and_its_line(jobs):
    supervisor = start_local(jobs, timeout=4)
    ready(jobs)
    order(jobs, 1, "hang")
    assert jobs.finish(supervisor, seconds=60) == [1]
    lines = jobs.output().splitlines()
    assert lines[0] == "error: no progress for 4 seconds: rank 1 fell behind."
    assert "rank 1: at step" in lines[1]
    assert "in misbehave (support/stand_in_job.py:" in lines[1]


def test_a_download_on_one_rank_is_no_hang_on_any(jobs):
    supervisor = start_local(jobs, timeout=3)
    ready(jobs)
    order(jobs, 1, "download")
    time.sleep(5)
    order(jobs, 1, "")
    supervisor.terminate()
    assert jobs.finish(supervisor) == [0], jobs.output()


@pytest.mark.parametrize("frozen", [0, 2])
def test_the_other_nodes_name_a_frozen_rank(jobs, frozen):
    ranks = start_bare(jobs, timeout=4)
    ready(jobs)
    victim = ranks.pop(frozen)
    victim.send_signal(signal.SIGSTOP)
    assert [rank.wait(60) for rank in ranks] == [1, 1]
    assert all(f"rank {frozen} went silent" in jobs.output(rank) for rank in ranks)


@pytest.mark.parametrize("dead", [0, 1])
def test_the_other_nodes_stop_when_a_rank_dies(jobs, dead):
    ranks = start_bare(jobs)
    ready(jobs)
    ranks.pop(dead).kill()
    assert jobs.finish(*ranks, seconds=60) == [1, 1]
    assert all(jobs.output(rank).startswith(f"error: rank {dead} ended unexpectedly") for rank in ranks)


def test_under_torchrun_a_shared_mistake_is_shown_once(jobs):
    for rank in range(3):
        order(jobs, rank, "mistake")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    assert jobs.finish(jobs.start(*torchrun, "-m", "tests.support.stand_in_job", jobs.folder, "{}")) == [1]
    assert jobs.output().count("data.bin is missing") == 1


def start_on_hosts(jobs, *arguments, cwd=None, config_path="", **variables):
    (jobs.folder / "hosts").write_text("alpha slots=3\nbeta slots=1\nspare slots=8\n")
    launch = {"hostfile": str(jobs.folder / "hosts"), "exclude": "alpha:1@spare"}
    path = jobs.stand_in_programs(ssh=SSH, pdsh=PDSH)
    return start(jobs, *arguments, variables={"PATH": path, "cwd": cwd, **variables}, launch=launch, path=config_path)


def test_pdsh_keeps_arguments_as_text_hides_keys_and_passes_on_a_stop(jobs):
    folder = jobs.folder / "my runs; $(touch broken)"
    folder.mkdir()
    (folder / ".deepspeed_env").write_text(
        "# site\nSITE_SETTING=on\n\nCOMET_API_KEY=hush1\nFROM_SHELL=$(echo hush)$SITE_SETTING\n"
        "SITE=/site\nLD_LIBRARY_PATH=$SITE/lib\nCUDA_VISIBLE_DEVICES=7\n"
    )
    arguments = ["--set", "save='a b' \"c\" $HOME `id` %n;\n\\ é", ""]
    hosts_own = dict.fromkeys(["TMPDIR", "CUDA_HOME", "POD_IP"], str(jobs.folder))
    variables = {**USERS_OWN, **hosts_own, "COMET_API_KEY": "hush2", "HOSTNAME": "first", "SLURM_JOB_ID": "17"}
    variables |= {"PWD": folder, "SET_BY_LOGIN": " ".join([*hosts_own, "AWS_PROFILE"])}
    launcher = start_on_hosts(jobs, *arguments, cwd=folder, config_path="$PWD/$SLURM_JOB_ID$TMPDIR", **variables)
    ranks = ready(jobs)
    assert {facts["path"] for facts in ranks} == {f"{folder}/17{jobs.folder}"}
    assert all(facts["argv"] == arguments and facts["folder"] == str(folder) for facts in ranks)
    environments = [facts["environment"] for facts in ranks]
    assert [e["CUDA_VISIBLE_DEVICES"] for e in environments] == ["0,2", "0,2", "0"]
    assert [(e["LOCAL_WORLD_SIZE"], e["SITE_SETTING"]) for e in environments] == [("2", "on"), ("2", "on"), ("1", "on")]
    expected = USERS_OWN | {"COMET_API_KEY": "hush1", "FROM_SHELL": "hushon", "LD_LIBRARY_PATH": "/site/lib"}
    for name in hosts_own:
        assert [e[name] for e in environments] == ["of alpha", "of alpha", "of beta"]
    assert all(e.items() >= expected.items() and e.get("HOSTNAME") != "first" for e in environments)
    assert_no_secret_shows(jobs)
    deposit = re.search(r"/tmp/(deepy-\w+)-%n", (jobs.folder / "bin" / "pdsh.log").read_text())[1]
    assert not list(Path("/tmp").glob(f"{deposit}*"))
    time.sleep(0.5)
    launcher.terminate()
    assert jobs.finish(launcher) == [0]
    assert len(saved(jobs)) == 3
    assert jobs.output() == ""


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_host_whose_tmp_cannot_be_written_gets_the_environment_in_its_home(jobs, monkeypatch, tmp_path, shell):
    monkeypatch.setenv("PATH", jobs.stand_in_programs(ssh=SSH))
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("PDSH_SSH_ARGS_APPEND", "-tt -n")
    monkeypatch.setattr("megatron.launch.remote._SCRIPT_FOLDERS", (str(tmp_path / "absent"), "~"))
    with pytest.raises(UserError, match="neither in /tmp nor in the home folder on alpha"):
        EnvironmentSender("pdsh", ["alpha"]).send(tmp_path / "exports")
    home.mkdir()
    (home / ".deepspeed_env").write_text('OPTIONS={"a": "it\'s"}\n')
    EnvironmentSender("pdsh", ["alpha"]).send(tmp_path / "exports")
    name, _, value = (tmp_path / "exports").read_text().strip().replace("%n", "0").partition("=")
    answer = subprocess.run([shell, "-c", f'export {name}="{value}"; printenv OPTIONS'], capture_output=True, text=True)
    assert (answer.stdout, answer.stderr) == ('{"a": "it\'s"}\n', "")
    assert os.listdir(home) == [".deepspeed_env"]


def test_a_host_that_cannot_be_reached_is_named_and_the_others_keep_no_secret(jobs, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", jobs.stand_in_programs(ssh=SSH))
    before = set(Path("/tmp").glob("deepy-*-0"))
    sender = EnvironmentSender("pdsh", ["alpha", "unreachable"])
    with pytest.raises(UserError, match="ssh cannot log in to unreachable"):
        sender.send(tmp_path / "exports")
    left = set(Path("/tmp").glob("deepy-*-0")) - before
    assert left and all(folder.stat().st_mode & 0o077 == 0 for folder in left)
    sender.clean_up()
    assert not all(folder.exists() for folder in left)


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        ("kill rank", 1, "a process on beta was ended by signal 9"),
        pytest.param("raise", 1, "ZeroDivisionError: a bug on rank 2", marks=pytest.mark.extended),
        pytest.param("interrupt", 130, "", marks=pytest.mark.extended),
        pytest.param("kill launcher", -9, "", marks=pytest.mark.extended),
    ],
)
def test_pdsh_leaves_no_rank_behind(jobs, action, status, message):
    launcher = start_on_hosts(jobs)
    pid = ready(jobs)[2]["pid"]
    {
        "raise": lambda: order(jobs, 2, "raise"),
        "kill rank": lambda: os.kill(pid, signal.SIGKILL),
        "interrupt": lambda: launcher.send_signal(signal.SIGINT),
        "kill launcher": launcher.kill,
    }[action]()
    assert jobs.finish(launcher, seconds=60) == [status]
    assert message in jobs.output()
    assert jobs.output().count("error:") == bool(message)
    assert len(saved(jobs)) == (3 if action == "interrupt" else 0)


# Both read the options that DeepSpeed gives them, start the tasks here, and pass SIGUSR1 on.
TASK_STARTER = """
import json, os, signal, subprocess, sys
words = sys.argv[1:]
json.dump(words, open(os.path.join(os.path.dirname(__file__), "arguments.json"), "w"))
count = words[words.index("-n") + 1]
slurm = {"SLURM_NTASKS": count, "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
def variables(rank):
    if __file__.endswith("srun"):
        return {**slurm, "SLURM_PROCID": rank, "SLURM_NODEID": rank, "SLURM_LOCALID": "0"}
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": count}
exports = [item for word in words if word.startswith("--export=") for item in word[9:].split(",")]
exports += [value for option, value in zip(words, words[1:]) if option == "-x"]
exports += [f"{name}={os.environ[name]}" for name in exports if name in os.environ]
inherited = os.environ if "ALL" in exports else {name: os.environ[name] for name in ("PATH", "DEEPY_TEST_JOB")}
shared = {**inherited, **dict(item.split("=", 1) for item in exports if "=" in item)}
signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
tasks = [subprocess.Popen(words[-4:], env={**shared, **variables(str(rank))}) for rank in range(int(count))]
sys.exit(max(task.wait() for task in tasks))
"""


@pytest.mark.parametrize("launcher", ["slurm", pytest.param("openmpi", marks=pytest.mark.extended)])
def test_deepspeeds_other_runners(jobs, launcher):
    (jobs.folder / "hosts").write_text("alpha slots=4\nbeta slots=4\nspare slots=4\n")
    path = jobs.stand_in_programs(ssh=SSH, srun=TASK_STARTER, sinfo="", mpirun=TASK_STARTER, ompi_info="")
    launch = {"hostfile": "hosts", "launcher": launcher, "num_nodes": 2, "num_gpus": 1, "comment": "it's a run"}
    (jobs.folder / ".deepspeed_env").write_text('NCCL_IB_HCA="=mlx5_0,mlx5_1"\nNCCL_DEBUG=INFO\nKEY=hush\n')
    process = start(jobs, variables={"PATH": path, "NCCL_DEBUG": "WARN", **USERS_OWN}, launch=launch)
    expected = {**USERS_OWN, "KEY": "hush", "NCCL_IB_HCA": "=mlx5_0,mlx5_1", "NCCL_DEBUG": "INFO", "TERM": "dumb"}
    assert all(facts["environment"].items() >= expected.items() for facts in ready(jobs, 2))
    assert [(f["environment"]["RANK"], f["environment"]["MASTER_ADDR"]) for f in ready(jobs, 2)] == [
        ("0", "127.0.0.1"),
        ("1", "127.0.0.1"),
    ]
    assert_no_secret_shows(jobs)
    time.sleep(0.5)
    process.terminate()
    assert jobs.finish(process) == [0]
    assert len(saved(jobs)) == 2
    words = set(json.loads((jobs.folder / "bin" / "arguments.json").read_text()))
    if launcher == "openmpi":
        assert {"--bind-to", "none"} <= words
    else:
        assert {"alpha,beta", "--ntasks-per-node=1", "--comment=it's a run", "--gpus-per-node=1"} <= words


# Like srun, this passes SIGUSR1 on, and answers SIGTERM by killing its task.
SRUN = """
import signal, subprocess, sys
task = subprocess.Popen([sys.executable, "-m", "tests.support.stand_in_job", *sys.argv[-2:]], start_new_session=True)
signal.signal(signal.SIGUSR1, lambda number, _: task.send_signal(number))
signal.signal(signal.SIGTERM, lambda *_: task.kill())
sys.exit(task.wait() and 5)
"""


@pytest.mark.parametrize("ending", ["scancel", "failure"])
def test_the_batch_script_lets_its_ranks_save_and_ends_with_their_status(jobs, ending):
    script = [str(ROOT / "examples" / "slurm.sbatch"), str(jobs.folder), '{"saving_seconds": 1}']
    as_a_job = "import os, sys; os.setsid(); os.execvp('bash', ['bash', *sys.argv[1:]])"
    job = jobs.start("-c", as_a_job, *script, PATH=jobs.stand_in_programs(srun=SRUN), RANK=0, WORLD_SIZE=1)
    ready(jobs, 1)
    os.killpg(job.pid, signal.SIGTERM) if ending == "scancel" else order(jobs, 0, "exit")
    assert (job.wait(60), len(saved(jobs))) == ((0, 1) if ending == "scancel" else (5, 0)), jobs.output()
