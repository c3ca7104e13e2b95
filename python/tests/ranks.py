"""Runs functions and commands on real processes, which meet by gloo over loopback.

They are forked from a launcher, which is itself forked before any test runs. So they import nothing, and inherit
neither a test's state nor its threads.
"""

import fcntl
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise.capture import Capture

_context = multiprocessing.get_context("fork")
_STREAMS = ("stdout", "stderr")
_MODELS = ("bert", "gpt2", "llama", "mixtral", "resnet", "t5", "vit")
# What each rank would otherwise import when it first needs it.
_PRELOADED = [
    "diffusers.models.unets.unet_2d",
    "peft",
    "shardwise.runtime.parallel",
    "torch._export.serde.serialize",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "torch.export._trace",
    *(f"transformers.models.{name}.modeling_{name}" for name in _MODELS),
]


class Outcome(NamedTuple):
    status: int | None
    out: str
    error: str


@cache
def launcher():
    for name in _PRELOADED:
        import_module(name)
    # A full collection would walk all that was imported, and so copy every page that the fork shares.
    gc.freeze()
    pool = ProcessPoolExecutor(1, _context)
    pool.submit(_prepare).result()
    return pool


def _prepare():
    torch.set_num_threads(1)
    # This renews PyTorch's thread pool after a fork. Left to autograd's threads, they race to do so and abort.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    # gloo's network thread spins while another holds its lock, so it must not preempt that one.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _export_in_turn(lock):
    """The first rank to need an export makes it, and the others find it in the cache."""
    export = Capture._export

    def in_turn(*arguments, **keywords):
        with open(lock, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return export(*arguments, **keywords)

    Capture._export = in_turn


def _enter(folder, environment, main, *arguments):
    _export_in_turn(f"{folder}/exporting")
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    for number, name in enumerate(_STREAMS, 1):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_APPEND), number)
        setattr(sys, name, open(number, "w", buffering=1))  # noqa: SIM115
    main(*arguments)


@contextmanager
def _processes(folder, environment, calls):
    processes = [_context.Process(target=_enter, args=(folder, environment, *call)) for call in calls]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _launch(job, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        for name in _STREAMS:
            Path(folder, name).touch()
        try:
            return launcher().submit(job, folder, dict(os.environ), *arguments).result()
        finally:
            for name in _STREAMS:
                getattr(sys, name).write(Path(folder, name).read_text())


def _rank(folder, rank, count, work, arguments):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=3), count, rank)
    return work(*arguments)


def _report(results, folder, rank, *rest):
    try:
        result = _rank(folder, rank, *rest)
        dist.barrier()
        results.put((rank, result, None))
    except BaseException:
        results.put((rank, None, traceback.format_exc()))


def _results(folder, environment, count, *job):
    results, found = _context.Queue(), {}
    with _processes(folder, environment, [(_report, results, folder, rank, count, *job) for rank in range(count)]):
        while len(found) < count:
            rank, found[rank], failure = results.get(timeout=600)
            assert failure is None, f"on rank {rank}:\n{failure}"
    return [found[rank] for rank in range(count)]


def on_ranks(count, work, *arguments):
    """What `work` returns on each rank."""
    return _launch(_results, count, work, arguments)


def _statuses(folder, environment, count, *job):
    with _processes(folder, environment, [(_rank, folder, rank, count, *job) for rank in range(count)]) as ranks:
        # Less than the process group's timeout, so that no rank ends by that.
        return [rank.join(120) or rank.exitcode for rank in ranks]


def exit_statuses(count, work, *arguments):
    """With nothing to stop the ranks when one fails. That of a rank that hangs is `None`."""
    return _launch(_statuses, count, work, arguments)


def _command(directory, main, words):
    os.chdir(directory)
    sys.argv = words
    sys.exit(main())


def _outcome(folder, environment, *command):
    with _processes(folder, environment, [(_command, *command)]) as [process]:
        process.join(300)
        # This lets torchrun stop its ranks.
        process.terminate()
        process.join(60)
    return Outcome(process.exitcode, *(Path(folder, name).read_text() for name in _STREAMS))


def command(main, *words):
    """Runs a program's `main` in a process of its own, with `words` as its `sys.argv`."""
    return _launch(_outcome, os.getcwd(), main, list(map(str, words)))


def _agent():
    # With the agent's handler, a forked rank that waits in a collective would not stop.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    torch.distributed.run.main()


def torchrun(*words, forks=True):
    """Unless it `forks` them, each rank is a new interpreter."""
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return command(_agent, "torchrun", *options, *(["--start-method=fork", "--run-path"] if forks else []), *words)
