"""Agreement between all ranks on small host values."""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


class HostGroup:
    """Runs on gloo, so it never waits for a GPU. A thread that talks to other ranks needs one of its own."""

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.size = 1
        self.rank = 0
        if dist.is_initialized():
            self.size = dist.get_world_size()
            self.rank = dist.get_rank()
        self._group = None
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=timeout)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on some rank."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self._group)
        return votes.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON-able value, on every rank. JSON, because torch's object collectives unpickle."""
        if self.size == 1:
            return [value]
        payload = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        # An all-gather needs equal lengths, and JSON ignores trailing spaces.
        longest = torch.tensor(len(payload))
        dist.all_reduce(longest, op=dist.ReduceOp.MAX, group=self._group)
        padded = torch.nn.functional.pad(payload, (0, int(longest) - len(payload)), value=ord(" "))
        received = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(received, padded, group=self._group)
        return [json.loads(part.numpy().tobytes()) for part in received]
