"""How ranks find each other, with threads for ranks."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from megatron.launch import rendezvous
from megatron.launch.ranks import RankInfo
from megatron.messages import UserError
from tests.support.jobs import free_port


def test_each_attempt_agrees_on_a_prefix_that_is_new_to_the_store():
    store, names = dist.HashStore(), []
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as ranks:
            asked = [
                ranks.submit(rendezvous._agree_on_prefix, store, RankInfo(r, 0, 3, 1), timedelta(minutes=1))
                for r in order
            ]
        (name,) = {answer.result() for answer in asked}
        names.append(name)
    assert len(set(names)) == 3


def test_a_rank_that_is_left_waiting_says_so(monkeypatch, capsys):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(rendezvous, "REMINDER_SECONDS", 0.1)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    with pytest.raises(UserError, match=r"the 8 ranks did not meet at 127\.0\.0\.1:"):
        rendezvous.rendezvous(RankInfo(0, 0, 8, 8), timedelta(seconds=1))
    assert "rank 0 is waiting for all 8 ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rank", "routes", "given", "expected"),
    [
        (0, {"first": "127.0.0.1", "here": "127.0.0.1", "10.1.0.2": "10.1.0.1"}, "", "ib0"),
        (1, {"first": "10.1.0.1", "here": "127.0.0.1"}, "", "ib0"),
        (1, {"first": "10.1.0.1", "here": "127.0.0.1"}, "eth0", "eth0"),
        (1, {"first": "10.1.0.1", "here": "10.9.0.1"}, "", ""),
    ],
    ids=["the first node", "another node", "the user's choice", "a name that others can reach"],
)
def test_gloo_is_kept_off_loopback_where_the_hosts_name_points_there(monkeypatch, rank, routes, given, expected):
    addresses = {"lo": "127.0.0.1", "eth0": "10.9.0.1", "ib0": "10.1.0.1"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(rendezvous.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(rendezvous, "_local_address_for", routes.__getitem__)
    monkeypatch.setattr(socket, "gethostname", lambda: "here")
    monkeypatch.setenv("MASTER_ADDR", "first")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", given)
    store = dist.HashStore()
    store.set("deepy/address/1", "10.1.0.2")
    rendezvous._select_gloo_interface(store, RankInfo(rank, 0, 2, 1))
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected
