"""A supervisor to which Ray delivers one kind of command late, as it now and then does. Ray's workers import this."""

import asyncio
import contextlib

import ray
from reshard_actors.supervisor import Supervisor

HOLD_SECONDS = 2


class LateSupervisor(Supervisor):
    """The command named `late` waits until a later one has overtaken it, or until it is plain that none can."""

    late = ""

    def __init__(self, setup, quota):
        super().__init__(setup, quota)
        self._overtaken = asyncio.Event()

    async def _deliver(self, name, argument):
        if name == self.late:
            self._overtaken.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._overtaken.wait(), HOLD_SECONDS)
        try:
            return await getattr(Supervisor, name.partition(" ")[0])(self, argument)
        finally:
            self._overtaken.set()

    async def order(self, orders, after=None):
        brings_series = any(isinstance(order.series, ray.ObjectRef) for order in orders)
        return await self._deliver("order with a series" if brings_series else "order", orders)

    async def use(self, setup, after=None):
        return await self._deliver("use", setup)

    async def check(self, tasks, after=None):
        return await self._deliver("check", tasks)


def delivering_late(command):
    return ray.remote(num_cpus=0)(type("Late", (LateSupervisor,), {"late": command}))
