"""What is found out about a target before the work."""

import errno
import os

import pytest

from reshard.errors import InputError, StorageError
from reshard.run.access import check_writable
from reshard.storage import open_store
from tests.support.proxy import conditional


def warnings_of(store):
    return check_writable(store).result()


@pytest.mark.slow
def test_a_store_that_ignores_conditional_writes_is_warned_of(bucket, proxy, caplog):
    store = open_store(f"{bucket.url}/out", proxy.options)
    assert warnings_of(store) == []
    proxy.rule = conditional("unconditional")
    [warning] = warnings_of(store)
    assert "ignores conditional writes" in warning
    assert "gs://" in warning
    assert (caplog.messages, bucket.names()) == ([warning], [])


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["not_implemented", (501, "NotImplemented"), (501, None)])
def test_a_store_that_cannot_take_a_claim_is_refused(answer, bucket, proxy):
    proxy.rule = conditional(answer)
    with pytest.raises(InputError, match="does not implement a PUT with If-None-Match"):
        warnings_of(open_store(f"{bucket.url}/out", proxy.options))
    assert (sorted(request.method for request in proxy.requests), bucket.names()) == (["DELETE", "PUT", "PUT"], [])


@pytest.mark.slow
def test_keys_that_may_not_delete_are_refused_at_once(bucket, proxy):
    proxy.rule = lambda request: "denied" if request.method == "DELETE" else None
    with pytest.raises(StorageError, match="Cannot delete"):
        check_writable(open_store(f"{bucket.url}/out", proxy.options))


def test_a_local_target_is_tried_and_nothing_is_left(tmp_path):
    assert warnings_of(open_store(tmp_path / "new/out")) == warnings_of(open_store(tmp_path)) == []
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="file/out: Not a directory"):
        warnings_of(open_store(tmp_path / "file/out"))


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Say what is mounted at the folder 'a bucket'. A disk is mounted within it."""

    def mount(source, kind):
        point = f"{tmp_path.resolve()}/a\\040bucket"
        rows = ["/dev/a / ext4", f"auto {point} autofs", f"{source} {point} {kind}", f"/dev/b {point}/disk xfs"]
        (tmp_path / "mounts").write_text("".join(f"{row} rw 0 0\n" for row in rows))
        monkeypatch.setattr("reshard.storage.mounts.TABLE", tmp_path / "mounts")
        return tmp_path / "a bucket"

    return mount


@pytest.mark.parametrize(
    ("source", "kind", "scheme"),
    [
        ("models", "fuse.gcsfuse", "gs://"),
        ("mountpoint-s3", "fuse", "s3://"),
        ("s3fs", "fuse.s3fs", "s3://"),
        ("blobfuse2", "fuse", "az://"),
        ("ossfs", "fuse.ossfs", "s3://"),
    ],
)
def test_a_mounted_bucket_is_refused_as_a_target(source, kind, scheme, mount, tmp_path):
    (tmp_path / "link").symlink_to(folder := mount(source, kind))
    for target in (folder, folder / "new/out", tmp_path / "link/out"):
        with pytest.raises(InputError, match=f"has mounted.*own {scheme} URL"):
            warnings_of(open_store(target))
    assert warnings_of(open_store(folder / "disk/out")) == warnings_of(open_store(f"{folder}-2")) == []


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.juicefs"])
def test_a_shared_disk_is_not(kind, mount):
    assert warnings_of(open_store(mount("server:/s3fs", kind) / "out")) == []


def lacking(monkeypatch, call, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, call, refuse)


@pytest.mark.parametrize(("call", "number"), [("link", errno.ENOSYS), ("link", errno.EPERM), ("pwrite", errno.EINVAL)])
def test_a_bucket_that_names_no_program_is_found_by_a_trial(call, number, mount, monkeypatch):
    (folder := mount("my-models", "fuse")).mkdir()  # as GKE's driver mounts one
    open_store(folder / "out").check_target()
    lacking(monkeypatch, call, number)
    with pytest.raises(InputError, match=r"FUSE \(my-models\) has mounted"):
        open_store(folder / "out").check_target()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("kind", ["fuse.daos", "fuseblk", "vfat"])
def test_a_known_disk_needs_no_hard_links(kind, mount, monkeypatch):
    (folder := mount("disk", kind)).mkdir()
    lacking(monkeypatch, "link", errno.ENOTSUP)
    open_store(folder / "out").check_target()
    assert not list(folder.iterdir())


def test_a_mounted_bucket_takes_one_file_without_a_rename_and_is_read(mount, monkeypatch):
    store = open_store(mount("mountpoint-s3", "fuse") / "reports")
    monkeypatch.delattr(os, "replace")
    store.put("report.html", b"page")
    assert store.read("report.html", 0, *store.files()["report.html"]) == b"page"


@pytest.mark.parametrize("number", [errno.EEXIST, errno.EIO])
def test_a_link_that_nfs_made_and_called_a_failure_wins_the_claim(number, tmp_path, monkeypatch):
    def link(*names, real=os.link):
        real(*names)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", link)
    store = open_store(tmp_path)
    assert (store.create("claim", b"mine"), store.create("claim", b"theirs")) == (True, False)
    assert store.get("claim") == b"mine"
