"""Which ranks a job gets, and how a rank learns its place."""

import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch import hosts
from megatron.launch.hosts import planned_world_size
from megatron.launch.launcher import launch
from megatron.launch.ranks import RankInfo, current_rank, expand_slurm_hosts
from megatron.launch.watchdog import Status, describe_stall
from megatron.messages import UserError
from tests.support.jobs import SSH, jobs  # noqa: F401

STEP = {
    "SLURM_JOB_ID": "4321",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "20",
    "SLURM_PROCID": "18",
    "SLURM_LOCALID": "2",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_JOB_NODELIST": "gpu[07-10]",
    "SLURM_STEP_NODELIST": "gpu[08-10]",
}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    monkeypatch.setattr(hosts, "gpu_count", lambda: 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("# rack 1\na slots=4\nb\tslots=4  # new\n\nc slots=2\n")
    return os.environ


@pytest.mark.parametrize(
    ("variables", "info", "address"),
    [
        (STEP, RankInfo(18, 2, 20, 4), "gpu08:24321"),
        (STEP | {"MASTER_ADDR": "head", "MASTER_PORT": "5"}, RankInfo(18, 2, 20, 4), "head:5"),
        (STEP | {"PMI_RANK": "18", "PMI_SIZE": "20"}, RankInfo(18, 2, 20, 4), "gpu08:24321"),
        (
            STEP | {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"},
            RankInfo(1, 1, 2, 2),
            "127.0.0.1:29500",
        ),
        (
            {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4", "MASTER_ADDR": "a"},
            RankInfo(5, 1, 8, 4),
            "a:29500",
        ),
        (
            {
                f"OMPI_COMM_WORLD_{k}": v
                for k, v in {"RANK": "1", "SIZE": "3", "LOCAL_RANK": "1", "LOCAL_SIZE": "3"}.items()
            },
            RankInfo(1, 1, 3, 3),
            "127.0.0.1:29500",
        ),
    ],
)
def test_the_rank_is_read_from_each_launchers_variables(environment, variables, info, address):
    environment.update(variables)
    assert current_rank() == info
    assert environment.items() >= info.variables().items()
    assert f"{environment['MASTER_ADDR']}:{environment['MASTER_PORT']}" == address
    assert current_rank() == info


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "ENVIRONMENT": "BATCH"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_STEP_ID": "4294967290"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_STEP_ID": "0"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "9", "SLURM_TASK_PID": "7"},
    ],
    ids=["no launcher", "sbatch script", "salloc shell", "lone srun task", "srun --pty shell"],
)
def test_shells_are_not_ranks(environment, variables):
    environment.update(variables)
    assert current_rank() is None
    assert "RANK" not in environment


def test_a_command_that_srun_itself_starts_on_a_terminal_is_a_rank(environment):
    environment.update(SLURM_PROCID="0", SLURM_NTASKS="2", SLURM_STEP_ID="0", SLURM_PTY_PORT="9")
    environment.update(SLURM_TASK_PID=str(os.getpgrp()))
    assert current_rank().world_size == 2


def test_the_config_names_the_master_where_the_launcher_does_not(environment):
    environment.update(OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_SIZE="2")
    with pytest.raises(UserError, match="Export MASTER_ADDR"):
        current_rank()
    current_rank(LaunchConfig(master_addr="head", master_port=7))
    assert (environment["MASTER_ADDR"], environment["MASTER_PORT"]) == ("head", "7")


def test_slurm_node_lists():
    expected = ["gpu08", "gpu09", "gpu10", "gpu12", "login", "r1n3-ib", "r2n3-ib"]
    assert expand_slurm_hosts("gpu[08-10,12],login,r[1-2]n[3]-ib") == expected


@pytest.mark.parametrize(
    ("keys", "slots"),
    [
        ({}, {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3], "c": [0, 1]}),
        ({"include": "c@a:3,1"}, {"a": [1, 3], "c": [0, 1]}),
        ({"exclude": "a@b:0"}, {"b": [1, 2, 3], "c": [0, 1]}),
        ({"num_nodes": 2, "num_gpus": 3}, {"a": [0, 1, 2], "b": [0, 1, 2]}),
        ({"include": "b"}, {"b": [0, 1, 2, 3]}),
    ],
)
def test_hostfile_selections(keys, slots):
    assert hosts.plan_hosts(LaunchConfig(hostfile="hosts", **keys)) == hosts.HostPlan(slots, remote=True)


def test_a_hostfile_of_this_machine_needs_no_ssh(tmp_path):
    (tmp_path / "hosts").write_text(f"{socket.gethostname()} slots=2\r\n", encoding="utf-16")
    assert not hosts.plan_hosts(LaunchConfig(hostfile="hosts")).remote
    assert hosts.plan_hosts(LaunchConfig(hostfile="hosts", force_multi=True)).remote


@pytest.mark.parametrize(
    ("gpus", "keys", "size"),
    [
        (0, {}, 3),
        (0, {"num_gpus": 5}, 5),
        (0, {"include": "localhost:0,5"}, 2),
        (8, {}, 8),
        (8, {"num_gpus": 2}, 2),
        (8, {"exclude": "localhost:7"}, 7),
        (8, {"launcher": "slurm"}, 32),
    ],
)
def test_world_size_without_a_hostfile(monkeypatch, environment, gpus, keys, size):
    environment["SLURM_JOB_NODELIST"] = "gpu[1-4]"
    monkeypatch.setattr(hosts, "gpu_count", lambda: gpus)
    assert planned_world_size(LaunchConfig(**keys), min_ranks=3) == size


def test_a_clusters_batch_does_not_start_a_clusters_worth_of_processes(monkeypatch):
    monkeypatch.setattr(hosts, "gpu_count", lambda: 0)
    with pytest.raises(UserError, match="need 4,096 ranks"):
        planned_world_size(LaunchConfig(), min_ranks=4096)


def test_a_lone_rank_runs_here_on_the_chosen_gpu(monkeypatch, environment):
    monkeypatch.setattr(hosts, "gpu_count", lambda: 2)
    environment["CUDA_VISIBLE_DEVICES"] = "4,6"
    before, seen = dict(environment), {}
    assert launch("train", [], LaunchConfig(include="localhost:1"), 1, lambda info: seen.update(environment) or 5) == 5
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["RANK"], seen["WORLD_SIZE"]) == ("6", "0", "1")
    assert environment == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_gpus": 3}, "`num_gpus` is 3, but the number of GPUs on localhost is 2"),
        ({"include": "localhost:2"}, "There are: localhost:0,1"),
        ({"exclude": "localhost"}, "leaves no slot"),
        ({"include": "localhost:0-1"}, "cannot be read"),
        ({"include": "a", "exclude": "b"}, "Keep one"),
        ({"num_nodes": 2}, "needs a `hostfile`"),
        ({"hostfile": "absent"}, "absent cannot be read"),
        ({"hostfile": "hosts", "num_nodes": 4}, "only these hosts"),
        ({"hostfile": "hosts", "num_gpus": 4}, "slots on c is 2"),
        ({"hostfile": "hosts"}, "needs the program pdsh"),
    ],
)
def test_impossible_launches_are_refused(monkeypatch, keys, message):
    monkeypatch.setattr(hosts, "gpu_count", lambda: 2)
    config = LaunchConfig(**keys)
    with pytest.raises(UserError, match=message):
        launch("train", [], config, planned_world_size(config), pytest.fail)


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="`master_port`"):
        launch("train", [], LaunchConfig(master_port=taken.getsockname()[1]), 1, pytest.fail)


def test_an_unreachable_host_is_named(jobs, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.undo()
    monkeypatch.setenv("PATH", jobs.stand_in_programs(ssh=SSH, pdsh=""))
    (tmp_path / "hosts").write_text("unreachable slots=1\n")
    with pytest.raises(UserError, match=r"cannot log in to unreachable.*Permission denied"):
        launch("train", [], LaunchConfig(hostfile=str(tmp_path / "hosts")), 1, pytest.fail)


@pytest.mark.parametrize("line", ["b", "b slots=0", "b slots=2.5", "a slots=1", "-oOption slots=1", "b;c slots=1"])
def test_a_bad_hostfile_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"a slots=1\n{line}\n")
    with pytest.raises(UserError, match="hosts:2: "):
        hosts.read_hostfile(tmp_path / "hosts")


@given(st.lists(st.sampled_from(["a", "b", "c", "@", ":", ",", "0", "3", "9", " ", "-"])).map("".join))
def test_include_and_exclude_split_the_slots_or_give_a_clear_error(text):
    def chosen(key):
        plan = hosts.plan_hosts(LaunchConfig(hostfile="hosts", **{key: text}))
        return [(host, slot) for host, slots in plan.slots.items() for slot in slots]

    try:
        both = chosen("include") + chosen("exclude")
    except UserError:
        return
    assert not text or len(both) == len(set(both)) == 10


@pytest.mark.parametrize(
    ("statuses", "finding"),
    [
        ([Status(9, location="x"), Status(8, location="x"), Status(9, location="x")], "rank 1 fell behind"),
        ([Status(9, location="wait", in_collective=True), Status(9, location="read")], "rank 1 fell behind"),
        ([Status(9, location="read")] * 2 + [Status(9, location="item")] * 3, "ranks 0-1 fell behind"),
        ([Status(9, location="read")] * 2, "ranks 0-1 stalled"),
        ([Status(9, location="read")], "rank 0 stalled"),
    ],
)
def test_a_stall_names_the_stragglers(statuses, finding):
    assert describe_stall(dict(enumerate(statuses)), [], 1800).startswith(f"no progress for 30 minutes: {finding}.")
