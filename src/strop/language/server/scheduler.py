"""Continuous batching: each pass over the weights gives every running reply its next token."""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from strop.errors import StropError
from strop.language.generation import IdleSequences, Reply

if TYPE_CHECKING:
    from strop.language.engine import Engine, Sequence

_PROMPT_STEP = 128  # a prompt's tokens in one step, during which the running replies wait

Event: TypeAlias = str | Exception | None  # a piece of text, a failure, or the end


class Stopping(StropError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down")


@dataclass(eq=False)
class Job:
    """`deliver` is called on the scheduler's thread."""

    reply: Reply
    deliver: Callable[[Event], object]
    cancelled: bool = False


class Scheduler:
    def __init__(self, engine: "Engine", parallel: int) -> None:
        self._engine, self._parallel, self._idle = engine, parallel, IdleSequences(engine, parallel)
        self._waiting: collections.deque[Job] = collections.deque()
        self._running: dict[Job, Sequence] = {}
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="strop scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise Stopping
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            if job in self._waiting:
                self._waiting.remove(job)

    def close(self) -> None:
        """Ends every job with an error, after the step in progress."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._wait():
            try:
                self._step()
            except Exception as error:  # such as a lack of memory, which giving up these sequences may mend
                self._fail_running(error)
        self._fail_running(Stopping())
        with self._changed:
            for job in self._waiting:
                job.deliver(Stopping())

    def _wait(self) -> bool:
        """Waits for work, and admits as many jobs as there is room for. False once the scheduler is closed."""
        for job in [job for job in self._running if job.cancelled or job.reply.finish]:
            self._idle.put(self._running.pop(job))
            job.deliver(None)
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting or self._running)
            while self._waiting and len(self._running) < self._parallel:
                job = self._waiting.popleft()
                self._running[job] = self._idle.take(job.reply.prompt)
                job.reply.cached = len(self._running[job])
            return not self._closed

    def _step(self) -> None:
        unfed = {job: job.reply.unfed(sequence) for job, sequence in self._running.items() if not job.reply.finish}
        feeds = {job: tokens for job, tokens in unfed.items() if len(tokens) == 1}
        if prompts := [job for job in unfed if job not in feeds]:
            feeds[prompts[0]] = unfed[prompts[0]][:_PROMPT_STEP]
        results = self._engine.feed([(self._running[job], tokens) for job, tokens in feeds.items()])
        for job, logits in zip(feeds, results, strict=True):
            if len(feeds[job]) < len(unfed[job]):
                continue
            try:
                if text := job.reply.add(logits):
                    job.deliver(text)
            except StropError as error:
                del self._running[job]
                job.deliver(error)

    def _fail_running(self, error: Exception) -> None:
        for job in self._running:
            job.deliver(error)
        self._running.clear()
