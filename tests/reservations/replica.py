"""A replica on the virtual clock, and a link to it. Only what things really take is scripted."""

import asyncio
import contextlib
import re
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from sordino.app.hosting.wire import decode, encode
from sordino.replicas.engine.ticket import EngineError
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.reservations.host import FeedHost
from sordino.replicas.reservations.modelled import ModelledExecutor
from sordino.replicas.reservations.slices import SlicedScheduler
from sordino.replicas.reservations.stepper import Stepper
from sordino.replicas.scheduler.sequence import work_of


def loop_time():
    return asyncio.get_running_loop().time()


def scripted_s(text):
    """Return how long a job really takes. A grammar or an adapter's path says so, as "300ms"."""
    found = re.search(r"(\d+)ms", text)
    return int(found[1]) / 1000 if found else 0.001


class Counting(ModelledExecutor):
    """Each token's text is its position, so that one that is lost or out of order shows."""

    def __init__(self, scheduler, costs):
        super().__init__(scheduler, costs)
        self._made = {}

    def take_results(self):
        return [(each, self._numbered(each, result)) for each, result in super().take_results()]

    def _numbered(self, ticket, result):
        if not isinstance(result, EngineOutput):
            return result
        position = self._made.get(ticket, len(ticket.request.produced))
        self._made[ticket] = position + 1
        return result._replace(token=result.token._replace(text=f"{position} "))


class Timed:
    """Wraps an executor, and works out how long its steps and its masks really take."""

    def __init__(self, executor, costs, *, dummies_take_time):
        self.worked_s, self.dummy_tokens = 0.0, 0
        self._executor, self._costs, self._dummies_take_time = executor, costs, dummies_take_time
        self._masks_from_s = {}

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def submit(self, ticket):
        seq = self._executor.submit(ticket)
        self._masks_from_s[seq] = loop_time()
        return seq

    def run(self, plan, started, now, fillers, late_masks):
        own_passes = len({chunk.seq.compartment for chunk in plan} - {None})
        self.worked_s = self._costs.work_s(work_of(plan)._replace(passes=1 + own_passes))
        self.dummy_tokens += sum(each.tokens for each in fillers)
        for each in fillers if self._dummies_take_time else ():
            self.worked_s += self._costs.chunk_s(0, each.tokens)
            self.worked_s += self._costs.step_s if each.has_own_pass else 0
        self._executor.run(plan, started, now, fillers, late_masks)
        for chunk in plan:
            if chunk.samples and chunk.seq not in late_masks():
                self._masks_from_s[chunk.seq] = loop_time() + self.worked_s

    def has_mask(self, seq):
        ready_s = self._masks_from_s[seq] + scripted_s(seq.request.sampling.grammar)
        return ready_s <= loop_time() + self.worked_s


class Replica:
    """Does what driver.py does.

    `step_s` is given a step's number and what its work costs, and returns how long it really takes.
    With None, the replica dies in that step.
    """

    def __init__(
        self,
        terms,
        settings,
        ledger,
        step_s=lambda n, worked_s: worked_s,
        executor=Counting,
        lora_of=lambda adapter: None,
        dummies_take_time=False,
        start_s=0,
    ):
        self.host, self.scheduler = FeedHost(ledger), SlicedScheduler(terms, settings, b"secret")
        self.executor = Timed(
            executor(self.scheduler, terms.costs), terms.costs, dummies_take_time=dummies_take_time
        )
        self.stepper = Stepper(
            self.executor,
            self.scheduler,
            terms,
            ledger.allowances,
            start_s=loop_time() + ledger.offset_s + start_s,
            accepts=lambda _: True,
            adapter_slots=settings.adapters.slots if settings.adapters else 0,
            start_load=self._start_load,
        )
        self.really_ended_s = []  # of each step
        self._ledger, self._step_s, self._lora_of = ledger, step_s, lora_of
        self._tasks = [asyncio.create_task(each) for each in (ledger.keep_up(), self._run())]

    @property
    def has_reserved_work(self):
        return any(each.seqs for each in self.scheduler.slices.values())

    def die(self):
        for task in self._tasks:
            task.cancel()
        self.host.end()

    def _start_load(self, adapter, party):
        def finish():
            with contextlib.suppress(InvalidStateError):  # it was cancelled
                load.set_result(self._lora_of(adapter))

        load = Future()
        asyncio.get_running_loop().call_later(scripted_s(adapter.path), finish)
        return load

    async def _run(self):
        offset_s = self._ledger.offset_s
        with contextlib.suppress(EngineError):
            while True:
                await asyncio.sleep(self.stepper.start_s - offset_s - loop_time())
                while not self.host.commands.empty():
                    self.host.commands.get()(self.stepper)
                self.executor.worked_s = 0.0
                self.stepper.run_step()
                takes_s = self._step_s(len(self.really_ended_s), self.executor.worked_s)
                if takes_s is None:
                    break
                await asyncio.sleep(takes_s)
                self.really_ended_s.append(loop_time())
                self.host.publish(self.stepper.end_step(loop_time() + offset_s))
        self.die()


class Cut(NamedTuple):
    """In place of a report's delay: the report is lost, and the link ends."""

    after_s: float


class Link:
    """Carries encoded messages in order. Each delay is a function of the message.

    Both are longer while a reserved party is busy, though still in time.
    """

    def __init__(self, replica, in_s=None, out_s=None):
        def usual_s(_message):
            return 0.006 if replica.has_reserved_work else 0.001

        self._host, self._in_s, self._out_s = replica.host, in_s or usual_s, out_s or usual_s
        self._inputs = asyncio.Queue()
        self._carrying = asyncio.create_task(self._carry_inputs())

    def post(self, message):
        self._inputs.put_nowait((loop_time() + self._in_s(message), decode(encode(message))))

    async def call(self, opening):
        async def send():
            async for report in self._host.serve(opening.feed):
                if isinstance(delay_s := self._out_s(report), Cut):
                    reports.put_nowait((loop_time() + delay_s.after_s, None))
                    return
                reports.put_nowait((loop_time() + delay_s, decode(encode(report))))
            reports.put_nowait((loop_time(), None))

        reports = asyncio.Queue()
        sending = asyncio.create_task(send())
        try:
            while report := await self._next(reports):
                yield report
        finally:
            sending.cancel()

    async def _carry_inputs(self):
        while True:
            self._host.receive(await self._next(self._inputs))

    async def _next(self, queue):
        at_s, message = await queue.get()
        await asyncio.sleep(at_s - loop_time())
        return message
