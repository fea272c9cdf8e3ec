"""Run a function on a group of gloo ranks. They are forked, which spares each of them the imports."""

import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist


def launch(world, function, *args, patience=None):
    """None if every rank finished. Otherwise the tracebacks, the earliest first."""
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(rank, world, folder, function, args)) for rank in range(world)]
        for rank in ranks:
            rank.start()
        running, codes = ranks, []
        while running and not any(codes):
            ended = multiprocessing.connection.wait([rank.sentinel for rank in running], patience)
            if not ended:
                codes.append(f"none within {patience} s")
            for rank in running:
                if rank.sentinel in ended:
                    rank.join()
                    codes.append(rank.exitcode)
            running = [rank for rank in running if rank.sentinel not in ended]
        for rank in running:  # they would wait for the failed one
            rank.kill()
            rank.join()
        if not any(codes):
            return None
        errors = folder / "errors"
        return errors.read_text() if errors.exists() else f"The ranks failed: exit codes {codes}"


def _rank(rank, world, folder, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK="0")
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=world, rank=rank)
        function(*args)
        dist.barrier()
    except BaseException:
        with open(folder / "errors", "a") as errors:
            errors.write(f"Rank {rank}: {traceback.format_exc()}\n")
        raise SystemExit(1) from None
