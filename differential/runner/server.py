"""A target's server: it imports SGLang once, and forks the workers that run its tasks."""

from __future__ import annotations

import gc
import os
import runpy
import shutil
import socket
import sys
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING

import msgspec

from radixspec.differential import devices
from radixspec.differential.errors import CannotCheck, NoKernel
from radixspec.differential.formats import names
from radixspec.differential.formats.repository import OVERRIDE

from . import tracing
from .messages import Answer, Order, Ready, Refused, Run, Setup

if TYPE_CHECKING:
    from .worker import Progress, Worker


def main(descriptor: int) -> None:
    # The descriptor is the server's own because the Rust core prints to standard output.
    client = Connection(descriptor)
    setup = msgspec.json.decode(client.recv_bytes(), type=Setup)
    # The collector would slow the import by a third, and later walk, and so copy, all of SGLang in every worker.
    gc.disable()
    greeting = _greeting(setup)
    gc.freeze()
    gc.enable()
    client.send_bytes(msgspec.json.encode(greeting))
    try:
        if isinstance(greeting, Ready):
            _serve(client, setup)
        else:
            client.poll(None)  # the client may still read the log
    except Exception:
        traceback.print_exc()
        with suppress(OSError, EOFError):
            socket.socket(fileno=os.dup(descriptor)).shutdown(socket.SHUT_WR)
            while client.recv_bytes():  # likewise
                pass
    finally:
        shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)  # the client cannot, if it was killed
        os.killpg(0, 9)  # this process leads a group of its own, so no worker outlives the client


def load(setup: Setup) -> Ready:
    if not __debug__:
        raise CannotCheck(f"{setup.python} runs with -O, which strips SGLang's assertions. Use one that does not.")
    if setup.sglang:
        sys.path.insert(0, setup.sglang)
    tracing.trace(setup.traced)
    names.declared.update(setup.names)
    gpu = devices.prepare(setup.device) if setup.device != "cpu" else None
    for script in filter(None, [setup.rules, setup.override]):
        runpy.run_path(script)
    from radixspec.differential.adapter import environment

    return environment.prepare(setup, gpu)


def spawned(setup: Setup, connection: Connection, progress: Progress, last_words: str, step_seconds: float) -> None:
    """A worker that is not a fork must load SGLang as the server did, before anything else imports it."""
    load(setup)
    from .worker import serve

    serve(setup, connection, progress, last_words, step_seconds)


def _greeting(setup: Setup) -> Ready | Refused:
    try:
        return load(setup)
    except CannotCheck as error:
        return Refused(str(error), error.see_log)
    except NoKernel as error:
        return Refused(error.told(setup.device))
    except Exception as error:
        frame = next(f for f in reversed(traceback.extract_tb(error.__traceback__)) if not f.filename.startswith("<"))
        if isinstance(error, MemoryError):
            return Refused("the machine has too little memory to import SGLang. Free some, or raise the ulimit.")
        if isinstance(error, ModuleNotFoundError) and error.name in ("sglang", "torch"):
            return Refused(
                f"{error.name} is not installed for {sys.executable}. Install SGLang there, "
                "or give --sglang a checkout or a release number, for which radixspec sets up an environment."
            )
        if isinstance(error, ModuleNotFoundError) and setup.device == "emulated" and "sglang" not in str(error.name):
            return Refused(NoKernel(f"with a GPU, SGLang imports {error.name}").told(setup.device))
        return Refused(
            f"this SGLang cannot be loaded. {type(error).__name__}: {error}\n  at {frame.filename}:{frame.lineno}\n"
            f"Mend the import or install what it lacks. What has changed in its API can be supplied in {OVERRIDE}."
        )


def _needs_new_worker(order: Order) -> bool:
    return isinstance(order.task, Run) and bool(order.task.layout)


def _serve(client: Connection, setup: Setup) -> None:
    from .worker import Worker

    orders: deque[Order] = deque()
    can_wait: deque[Order] = deque()
    idle: list[Worker] = []
    busy: dict[object, tuple[Worker, Order]] = {}
    while True:
        while (orders or can_wait) and len(busy) < setup.jobs:
            order = (orders or can_wait).popleft()
            worker = idle.pop() if idle and not _needs_new_worker(order) else Worker(setup)
            worker.send(order.task)
            busy[worker.connection] = worker, order
        for ready in wait([client, *(worker.connection for worker, _ in busy.values())]):
            if ready is client:
                try:
                    order = msgspec.json.decode(client.recv_bytes(), type=Order)
                except (EOFError, ConnectionError):
                    return
                (can_wait if order.can_wait else orders).append(order)
                continue
            worker, order = busy.pop(ready)
            reply, alive = worker.receive()
            if alive and _needs_new_worker(order):
                worker.close()
            elif alive:
                idle.append(worker)
            client.send_bytes(msgspec.json.encode(Answer(order.number, reply)))
