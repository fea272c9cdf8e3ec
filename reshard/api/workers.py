"""Choose the executor, and the memory that its workers get."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import Any

from reshard.api.options import choice
from reshard.planner.budget import Budget
from reshard.run.executor import Executor, LocalExecutor
from reshard.run.mover.worker import Setup
from reshard.storage import Store
from reshard.text import parse_size


def executor_name(options: Mapping[str, Any]) -> str:
    name = choice("executor", options.get("executor"))
    if name != "auto":
        return name
    in_job = os.environ.get("RAY_ADDRESS") or os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    return "ray" if in_job or ("ray" in sys.modules and sys.modules["ray"].is_initialized()) else "local"


def start_executor(setup: Setup, options: Mapping[str, Any], adapter: Store | None = None) -> Executor:
    if adapter:
        setup = dataclasses.replace(setup, stores=(*setup.stores, adapter))
    if executor_name(options) == "local":
        return LocalExecutor(setup, options.get("workers"))
    from reshard_actors.pool import RayExecutor  # Ray is slow to import

    return RayExecutor(setup, options.get("workers"))


def budget_of(options: Mapping[str, Any], equal_parts: bool = False) -> Budget:
    return Budget(parse_size(options.get("memory_per_worker", "512MiB"), "--memory-per-worker"), equal_parts)
