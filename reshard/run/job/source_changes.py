"""The last look at a job's sources, before it publishes what it made of them."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.side_files import Carried
from reshard.planner.plan import Plan
from reshard.run import small_files
from reshard.run.audit import audit_files
from reshard.run.identity import Identity, weight_files
from reshard.run.job.context import Context
from reshard.storage import FileInfo, Reader


def require_unchanged_sources(run: Context, written: Reader) -> None:
    """Refuse a source that has changed. One that has only been touched must still give what was written."""
    plan = run.plan
    _require_same_side_files(plan, run.identity)
    touched = _touched_weights(plan.source)
    if not touched:
        return
    plan.units.measured = {}  # those are of the bytes as they were
    with run.workers(written, written) as scanner:
        proved = audit_files(plan, written.files(), scanner)
    run.outcome.read_bytes += proved.read_bytes
    touched_again = _stamps(_touched_weights(plan.source)) != _stamps(touched)
    if proved.files != plan.sizes.keys() or touched_again:
        raise touched[0].store.changed(touched[0].path)


def _stamps(files: list[Carried]) -> list[object]:
    return [file.info.stamp for file in files]


def _touched_weights(source: Checkpoint) -> list[Carried]:
    """The files that have been touched and have kept their versions, of which only the bytes can tell.

    A file with another version is refused. Each read is pinned, but this also notices a change after the last one.
    """
    stores = source.stores()
    touched = []
    for name, files in weight_files(source).items():
        store = stores[name]
        now = store.files()
        for path, info in files.items():
            if now.get(path) != info:
                raise store.changed(path)
            if now[path].stamp != info.stamp:
                touched.append(Carried(store, path, now[path]))
    return touched


def _require_same_side_files(plan: Plan, identity: Identity) -> None:
    """A side file on a disk is read twice, for its hash and for the target, and its version may hide a change."""
    listings: dict[Reader, dict[str, FileInfo]] = {}
    for path, file in plan.target.small_files.items():
        if not isinstance(file, Carried) or file.store.remote:
            continue
        if file.store not in listings:
            listings[file.store] = file.store.files()
        now = listings[file.store].get(file.path)
        touched = now == file.info and now.stamp != file.info.stamp
        if touched and small_files.sha256(file) != identity["small_files"][path]:
            raise file.store.changed(file.path)
