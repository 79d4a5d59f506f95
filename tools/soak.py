#!/usr/bin/env python
"""Injects faults into a two-rank training run, and checks that it ends exactly as an uninterrupted run does.

Each round starts `deepy train` again, and ends it with a signal at a random moment or makes it diverge. No round may
lose a checkpoint, print a traceback or leave a process behind.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
STEPS_PER_KILL = 6
STOP_TIMEOUT_SECONDS = 60
RUN_TIMEOUT_SECONDS = 1800
# Rounds cycle through both tuples. Their lengths are coprime, so every fault occurs at every moment.
FAULTS = (
    "SIGKILL to a rank",
    "a divergence",
    "SIGKILL to a loader worker, then a hang-up",
    "Ctrl-C",
    "SIGKILL to the launcher",
    "a hang-up",
    "SIGKILL to everything",
)
MOMENTS = ("a save", "a step", "a save", "a step", "start-up")
CONFIG = {
    "num_gpus": 2,
    "num_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "seq_length": 128,
    "max_position_embeddings": 128,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "tokenizer_type": "CharLevelTokenizer",
    "data_path": str(ROOT / "configs" / "sample" / "austen.txt"),
    "text_split": "blank-line",
    "num_workers": 1,
    "lr_decay_style": "cosine",
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "checkpoint_factor": 3,
    "keep_last_n_checkpoints": 1,
    "extra_save_iters": [0],
    "max_nonfinite_steps": 4,
    "log_interval": 1,
    "eval_interval": 7,
    "eval_iters": 1,
}


def reset_signal_handlers() -> None:
    """Restore SIGINT and SIGHUP, which a child would inherit as ignored in the background or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Attempt:
    """One start of `deepy train`."""

    def __init__(self, save: Path, steps: int, *overrides: str) -> None:
        self.save = save
        self.log = save.with_suffix(".log")
        config = save.with_suffix(".yml")
        config.write_text(json.dumps({**CONFIG, "save": str(save), "train_iters": steps}))
        self._earlier_records = len(self._records())
        command = [sys.executable, str(ROOT / "deepy.py"), "train", str(config)]
        command += [f"--set={override}" for override in overrides]
        with self.log.open("w") as log:
            self.launcher = psutil.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, preexec_fn=reset_signal_handlers
            )

    def ranks(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [child for child in self.launcher.children() if "megatron.run" in child.cmdline()]
        return []

    def last_step(self) -> int:
        """Return the last step that this attempt has recorded, or 0."""
        records = self._records()[self._earlier_records :]
        return json.loads(records[-1])["step"] if records else 0

    def start_step(self) -> int | None:
        """Return the step from which this attempt continued, or None if it has recorded nothing."""
        records = self._records()[self._earlier_records :]
        return json.loads(records[0])["start_step"] if records else None

    def is_saving(self) -> bool:
        return any(self.save.glob(".unfinished-*"))

    def wait_until(self, condition: Callable[[], bool], pause: float = 0.02) -> None:
        deadline = time.monotonic() + RUN_TIMEOUT_SECONDS
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                self.launcher.kill()
                self.expect(False, "the run ended or hung by itself")
            time.sleep(pause)

    def finish(self, status: int | None = 0) -> None:
        """Wait for the launcher to exit with `status`, or with any status if that is None."""
        exit_status = self.launcher.wait(RUN_TIMEOUT_SECONDS)
        self.expect(status in (None, exit_status), f"the run ended with status {exit_status}")
        self.expect("Traceback" not in self.log.read_text(), "there is a traceback")

    def expect(self, condition: object, problem: str) -> None:
        """Exit with `problem` and the run's log, unless `condition` holds."""
        if not condition:
            sys.exit(f"FAILED: {problem}:\n{self.log.read_text()}")

    def _records(self) -> list[bytes]:
        """Return the complete lines of the metrics file, which all attempts share."""
        path = self.save / "metrics.jsonl"
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def inject_fault(attempt: Attempt, fault: str, moment: str, step: int, rng: random.Random) -> float:
    """End the attempt with `fault` at `moment`, and return the seconds that its processes took to exit."""
    attempt.wait_until(lambda: len(attempt.ranks()) == 2)
    if moment == "start-up" and "loader" not in fault:
        deadline = time.monotonic() + rng.uniform(0, 10)
        attempt.wait_until(lambda: time.monotonic() > deadline or attempt.last_step() > 0)
    else:
        attempt.wait_until(lambda: attempt.last_step() >= step)
    if "loader" in fault:
        rng.choice([worker for rank in attempt.ranks() for worker in rank.children()]).kill()
        attempt.wait_until(lambda: "a loader process ended" in attempt.log.read_text())

    ranks = attempt.ranks()
    processes = [attempt.launcher, *attempt.launcher.children(recursive=True)]
    if moment == "a save":
        attempt.wait_until(attempt.is_saving, pause=0.001)
        time.sleep(rng.uniform(0, 0.005))
    else:
        time.sleep(rng.uniform(0, 0.05))

    signal_number = signal_for(fault)
    victims = {"SIGKILL to a rank": [rng.choice(ranks)], "SIGKILL to everything": processes}
    for victim in victims.get(fault, [attempt.launcher]):
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(signal_number)
    start = time.monotonic()
    wait_for_exit(processes, fault)

    if signal_number == signal.SIGHUP and attempt.last_step() > 0:
        # After a hang-up, a run that has trained must save and exit cleanly.
        attempt.finish(status=0)
        attempt.expect(last_safe_step(attempt.save) == attempt.last_step(), "the hang-up lost steps")
    else:
        attempt.finish(status=None)
    return time.monotonic() - start


def signal_for(fault: str) -> signal.Signals:
    if "hang-up" in fault:
        return signal.SIGHUP
    if fault == "Ctrl-C":
        return signal.SIGINT
    return signal.SIGKILL


def wait_for_exit(processes: list[psutil.Process], fault: str) -> None:
    """Wait for all `processes` to exit. If some take too long, kill them and fail."""
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while alive := [process for process in processes if is_alive(process)]:
        if time.monotonic() > deadline:
            for process in alive:
                process.kill()
            sys.exit(f"FAILED: {alive} outlived {fault}")
        time.sleep(0.05)


def wait_for_divergence(attempt: Attempt) -> str:
    """Wait for a diverging run to fail, and return the override that it suggests for rolling back."""
    attempt.finish(status=1)
    match = re.search(r"--set (iteration=\d+)", attempt.log.read_text())
    attempt.expect(match, "no healthy checkpoint was offered")
    assert match is not None
    return match[1]


def last_safe_step(save: Path) -> int:
    """Return the step of the newest healthy checkpoint, which no kill or divergence may lose, or 0."""
    from megatron.checkpoint.format import find_step_folder
    from megatron.checkpoint.retention import last_healthy_step

    latest = find_step_folder(save)
    if latest is None:
        return 0
    return last_healthy_step(save, int(latest.name.removeprefix("global_step"))) or 0


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def find_differences(run: Path, reference: Path, steps: int) -> list[str]:
    """Return the names of the checkpoint files and loss curves in which two runs differ.

    Weight and optimizer files are compared as bytes, and losses as `deepy plot` reads them.
    """
    from megatron.tracking.metrics_file import read_metrics

    def read_results(save: Path) -> dict[str, object]:
        files = {path.name: path.read_bytes() for path in (save / f"global_step{steps}").glob("*.safetensors")}
        (curves,) = read_metrics(save / "metrics.jsonl").runs.values()
        if not files or len(curves["train/loss"]) != steps:
            sys.exit(f"FAILED: {save} lacks its last checkpoint, or the loss of some step")
        return {**files, **{name: curves[name] for name in ("train/loss", "valid/loss", "test/loss")}}

    actual = read_results(run)
    expected = read_results(reference)
    return [name for name in sorted(actual.keys() | expected.keys()) if actual.get(name) != expected.get(name)]


def soak(folder: Path, kills: int, seed: int) -> None:
    """Train a reference run, and then the same run through `kills` rounds of faults. Exit if they differ."""
    rng = random.Random(seed)
    steps = STEPS_PER_KILL * kills + 30  # the margin keeps the run from ending before its last kill
    Attempt(folder / "unbroken", steps).finish()

    fault_steps = sorted(rng.randint(1, STEPS_PER_KILL * kills) for _ in range(kills))
    save = folder / "killed"
    slowest_exit = 0.0
    interrupted_saves = 0
    # After a rollback, every later command repeats its override, as a scheduler's requeue would.
    rollback: list[str] = []
    for number, step in enumerate(fault_steps):
        fault = FAULTS[number % len(FAULTS)]
        moment = MOMENTS[number % len(MOMENTS)]
        safe_step = last_safe_step(save)
        if fault == "a divergence":
            overrides = ["optimizer.params.lr=1e12", "override_lr_scheduler=true"]
            if rollback:
                overrides.append(f"iteration={safe_step}")
            attempt = Attempt(save, steps, *overrides)
            rollback = [wait_for_divergence(attempt)]
            summary = fault
        else:
            attempt = Attempt(save, steps, *rollback)
            slowest_exit = max(slowest_exit, inject_fault(attempt, fault, moment, step, rng))
            if moment == "a save" and attempt.is_saving():
                interrupted_saves += 1
            summary = f"{fault} during {moment}"
        attempt.expect(attempt.start_step() in (None, safe_step), f"the run did not go on from step {safe_step}")
        attempt.expect(last_safe_step(save) >= safe_step, f"the checkpoint of step {safe_step} is lost")
        errors = [line for line in attempt.log.read_text().splitlines() if line.startswith("error")]
        summary += f", after step {attempt.last_step()}: status {attempt.launcher.returncode}"
        print(f"{number + 1}. {summary}", *errors, sep="\n   ", flush=True)

    Attempt(save, steps, *rollback).finish()
    differences = find_differences(save, folder / "unbroken", steps)
    if differences:
        sys.exit(f"FAILED: these differ from the unbroken run's: {', '.join(differences)}")
    print(
        f"{kills} rounds in {steps} steps; {interrupted_saves} cut a save short; "
        f"the slowest end took {slowest_exit:.1f} s."
    )
    print("Weights, optimizer state and losses equal the unbroken run's, bit for bit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the runs in a new folder under this one")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # GPU kernels do not repeat bit for bit
    if args.folder:
        args.folder.mkdir(parents=True, exist_ok=True)
        soak(Path(tempfile.mkdtemp(dir=args.folder.resolve())), args.kills, args.seed)
    else:
        with tempfile.TemporaryDirectory() as folder:
            soak(Path(folder), args.kills, args.seed)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main()
