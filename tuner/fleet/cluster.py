"""The GPUs of a Ray cluster. Each problem is a task that holds one whole GPU."""

import os
from collections import Counter
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from msgspec import msgpack

from tuner.errors import TunerError, UnavailableError, WorkerError
from tuner.fleet.agent import AGENT, Answer, Job
from tuner.fleet.connecting import connected, import_ray
from tuner.fleet.fleet import RETRIES, START_TIMEOUT_S, ask_platform, ask_to_tune, is_loss, usable
from tuner.graphs.decoding import from_msgpack
from tuner.knob_spaces.platform import Platform
from tuner.measure.recording import Recording
from tuner.measure.worker import Worker

_NO_NODE = "no node with its kind of GPU is left in the cluster"

_agents: dict[tuple[str, str | None], Worker] = {}  # in a Ray worker: at most one


def _task(service: str, recording: bytes, job: bytes | None) -> bytes | TunerError:
    """The answer to `job`, or without one the platform. Only what Ray should retry is raised.

    Ray may give this process another GPU for its next task, and CUDA reads that choice only once. So the
    agent is a child, kept for as long as the GPU stays the same.
    """
    key = (service, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if key not in _agents:
        while _agents:
            _agents.popitem()[1].stop()
        _agents[key] = Worker(service, 0, from_msgpack(recording, Recording | None))
    agent = _agents[key]
    try:
        return msgpack.encode(ask_to_tune(agent, from_msgpack(job, Job)) if job else ask_platform(agent))
    except TunerError as error:
        if not is_loss(error):
            return error
        agent.stop()
        raise


class RayFleet:
    """`address` is a cluster's, or "local" to start one. A replay takes a CPU where a search takes a GPU."""

    def __init__(self, address: str, recording: Recording | None = None, service: str = AGENT) -> None:
        self._exits = ExitStack()
        self._running: dict[Future[Any], tuple[Any, list[str]]] = {}  # each task, and the nodes it may use
        try:
            self._ray = self._exits.enter_context(connected(address))
            self._resource = "CPU" if recording else "GPU"
            self._arguments = (service, self._ray.put(msgpack.encode(recording)))
            self._remote = self._ray.remote(
                num_gpus=0 if recording else 1, max_calls=0, max_retries=RETRIES, retry_exceptions=True
            )(_task)
            self._survey()
        except BaseException:
            self.close()
            raise

    def submit(self, platform: Platform, job: Job) -> "Future[Answer]":
        return self._start(self._nodes[platform], msgpack.encode(job), Answer)

    def check(self) -> None:
        alive = self._alive()
        self._running = {future: task for future, task in self._running.items() if not future.done()}
        for future, (_, nodes) in self._running.items():
            if alive.keys().isdisjoint(nodes):
                self._give_up(future, _NO_NODE)

    def close(self) -> None:
        self._exits.close()

    def _alive(self) -> dict[str, Any]:
        return {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}

    def _survey(self) -> None:
        """Ray's name for an accelerator is too coarse for a key, so each node is asked for its platform."""
        nodes = {id_: n for id_, n in self._alive().items() if n["Resources"].get(self._resource, 0) >= 1}
        if not nodes:
            raise UnavailableError(f"No node of the Ray cluster has a {self._resource}; add one that has.")
        asked = {id_: self._start([id_], None, Platform) for id_ in nodes}
        for late in wait(asked.values(), START_TIMEOUT_S).not_done:
            self._give_up(late, f"it had no {self._resource} free within {START_TIMEOUT_S:g} s")
        names = {id_: f"node {node['NodeManagerAddress']} ({id_[:8]})" for id_, node in nodes.items()}
        platforms = usable({names[id_]: each.exception() or each.result() for id_, each in asked.items()})  # type: ignore[misc]
        self.slots: Counter[Platform] = Counter()
        self._nodes: dict[Platform, list[str]] = {}
        for id_, node in nodes.items():
            if platform := platforms.get(names[id_]):
                self.slots[platform] += int(node["Resources"][self._resource])
                self._nodes.setdefault(platform, []).append(id_)

    def _start(self, nodes: list[str], job: bytes | None, returns: type) -> "Future[Any]":
        among = {"ray.io/node-id": f"in({','.join(nodes)})"}
        task = self._remote.options(label_selector=among).remote(*self._arguments, job)
        future: Future[Any] = Future()
        self._running[future] = (task, nodes)
        task.future().add_done_callback(partial(_settle, future, returns))
        return future

    def _give_up(self, future: "Future[Any]", reason: str) -> None:
        with suppress(InvalidStateError):
            future.set_exception(WorkerError(reason))
            self._ray.cancel(self._running[future][0], force=True)


def _settle(future: "Future[Any]", returns: type, task: "Future[Any]") -> None:
    with suppress(InvalidStateError):  # it was given up on
        try:
            value = task.result()
            if isinstance(value, TunerError):
                future.set_exception(value)
            else:
                future.set_result(from_msgpack(value, returns))
        except import_ray().exceptions.TaskUnschedulableError:
            future.set_exception(WorkerError(_NO_NODE))
        except Exception as error:
            cause = getattr(error, "cause", None) or error
            ours = isinstance(cause, TunerError)
            future.set_exception(cause if ours else WorkerError(f"its Ray task failed: {cause}"))
