"""Real training under each way of starting several nodes. The nodes are processes on loopback."""

import os
import re
import shutil
import signal

import psutil
import pytest

from megatron.run.cli import main
from tests.support.jobs import PDSH, ROOT, SSH, free_port, jobs  # noqa: F401
from tests.support.runs import AUSTEN, assert_same_run, metric, train, write_config

# ruff: noqa: F811

KEYS = {"data_path": "data/austen_text_document", "text_split": None, "train_iters": 3}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """A folder with a dataset in `data`, and the run of one process on it in `run`."""
    folder = tmp_path_factory.mktemp("one-process")
    (folder / "data").mkdir()
    (folder / "austen.txt").write_text(AUSTEN.read_text()[:60_000])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("DEEPY_CACHE", str(folder / "cache"))
        flags = ["--tokenizer-type", "CharLevelTokenizer", "--text-split", "blank-line", "--append-eod"]
        assert main(["preprocess", "--input", "austen.txt", "--output-prefix", "data/austen", *flags]) == 0
        train(folder / "run", **KEYS)
    return folder


@pytest.fixture
def nodes(one_process, tmp_path):
    """Each has its own read-only copy of the data, and its own cache."""
    folders = [tmp_path / f"node {number}" for number in range(2)]
    for folder in folders:
        shutil.copytree(one_process / "data", folder / "data")
        for path in [*(folder / "data").iterdir(), folder / "data"]:
            path.chmod(0o555)

    def listing():  # root can write there anyway
        return {path: path.stat().st_mtime_ns for folder in folders for path in (folder / "data").iterdir()}

    before = listing()
    yield [{"cwd": folder, "DEEPY_CACHE": folder / "cache"} for folder in folders]
    assert listing() == before
    for folder in folders:
        (folder / "data").chmod(0o755)


def torchrun_agents(jobs, nodes, config):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        jobs.start(*torchrun, f"--node-rank={n}", ROOT / "train.py", config, **node) for n, node in enumerate(nodes)
    ]


def slurm_tasks(jobs, nodes, config):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    return [
        jobs.start(ROOT / "train.py", config, SLURM_PROCID=n, SLURM_NODEID=n, SLURM_LOCALID=0, **step, **node)
        for n, node in enumerate(nodes)
    ]


def hostfile_launcher(jobs, nodes, config):
    (jobs.folder / "hosts").write_text("alpha slots=1\nbeta slots=1\n")
    settings = ["--set", f"hostfile={jobs.folder / 'hosts'}", "--set", f"master_port={free_port()}"]
    path = jobs.stand_in_programs(ssh=SSH, pdsh=PDSH)
    return [jobs.start(ROOT / "deepy.py", "train.py", config, *settings, PATH=path, **nodes[0])]


@pytest.mark.parametrize(
    "start", [pytest.param(torchrun_agents, marks=pytest.mark.extended), slurm_tasks, hostfile_launcher]
)
def test_two_nodes_train_as_one_process_does(jobs, nodes, one_process, tmp_path, start):
    processes = start(jobs, nodes, write_config(tmp_path / "run", **KEYS))
    assert set(jobs.finish(*processes)) == {0}, jobs.output()
    assert "on 2 x " in jobs.output()
    assert_same_run(tmp_path / "run", one_process / "run", 1e-5)


@pytest.mark.extended
def test_a_run_survives_a_kill_a_divergence_and_a_hangup_bit_for_bit(jobs):
    soak = jobs.start(ROOT / "tools" / "soak.py", "--kills=3", "--folder=runs")
    assert jobs.finish(soak, seconds=600) == [0], jobs.output()
    killed, error, diverged, other_error, hung_up, _, verdict = jobs.output().splitlines()
    assert re.match(r"1\. SIGKILL to a rank during a save, .*status 137", killed)
    assert re.match(r" +error: rank [01] was ended by signal 9", error)
    assert re.match(r"2\. a divergence, .*status 1", diverged)
    assert "have diverged" in other_error
    assert re.match(r"3\. SIGKILL to a loader worker, then a hang-up .*status 0", hung_up)
    assert "bit for bit" in verdict


@pytest.mark.parametrize(
    ("rendezvous", "victim"),
    [
        ("c10d", 1),
        *(pytest.param(*case, marks=pytest.mark.extended) for case in [("c10d", 0), ("static", 0), ("static", 1)]),
    ],
)
def test_torchrun_restarts_two_agents_to_an_uninterrupted_runs_weights(jobs, nodes, tmp_path, rendezvous, victim):
    keys = KEYS | {"train_iters": 40, "train_batch_size": 4, "checkpoint_factor": 3}
    config = write_config(tmp_path / "run", **keys)
    options = [f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", *options]
    agents = [jobs.start(*torchrun, f"--node-rank={n}", ROOT / "train.py", config, **nodes[n]) for n in range(2)]
    jobs.wait_until((tmp_path / "run" / "latest").exists)
    ranks = {rank.environ()["RANK"]: rank for agent in agents for rank in psutil.Process(agent.pid).children()}
    ranks[str(victim)].kill()
    assert jobs.finish(*agents) == [0, 0], jobs.output()
    assert "resuming from" in jobs.output()
    unbroken = train(tmp_path / "unbroken", **keys | {"data_path": nodes[0]["cwd"] / KEYS["data_path"]})
    assert_same_run(tmp_path / "run", unbroken, 1e-4)


def train_until_step_2(jobs, nodes, start, **keys):
    save = jobs.folder / "run"
    processes = start(jobs, nodes, write_config(save, **KEYS | {"train_iters": 100_000, "num_workers": 1} | keys))
    jobs.wait_until(lambda: "step 2/" in jobs.output())
    return save, processes


@pytest.mark.extended
@pytest.mark.parametrize("start", [torchrun_agents, slurm_tasks, hostfile_launcher])
def test_sigterm_on_one_node_saves_on_all(jobs, nodes, start):
    save, processes = train_until_step_2(jobs, nodes, start)
    # A signalled torchrun agent reports failure whatever its ranks do, so there the signal goes to the rank.
    target = psutil.Process(processes[-1].pid)
    (target.children()[0] if start is torchrun_agents else target).terminate()
    assert set(jobs.finish(*processes)) == {0}, jobs.output()
    assert (save / "latest").read_text() == f"global_step{max(metric(save, 'train/loss'))}"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (0, signal.SIGKILL, "error: rank 0 ended unexpectedly"),
        (1, signal.SIGKILL, "error: rank 1 ended unexpectedly"),
        (0, signal.SIGSTOP, "rank 0 went silent"),
        (1, signal.SIGSTOP, "rank 1 went silent"),
    ],
)
def test_the_surviving_node_names_the_lost_one(jobs, nodes, victim, number, message):
    _, tasks = train_until_step_2(jobs, nodes, slurm_tasks, hang_timeout_minutes=0.5)
    tasks[victim].send_signal(number)
    assert tasks[1 - victim].wait(60) == 1
    assert message in jobs.output()
    assert "Traceback" not in jobs.output()
