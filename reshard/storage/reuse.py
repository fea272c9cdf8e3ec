"""Keep stored bytes instead of writing them again, where a store allows."""

import os

from reshard.storage import Store, local


def holds_part(store: Store, path: str, upload: str, size: int, offset: int, tag: str, data: memoryview) -> bool:
    """Whether the part with this tag is these bytes, in a file of this size. False if the store cannot tell."""
    if isinstance(store, local.LocalStore):
        draft = local._draft(path, upload)
        return os.path.getsize(store.name(draft)) == size and store.read(draft, offset, len(data)) == data
    from reshard.storage import s3

    return isinstance(store, s3.S3Store) and tag.partition(" ")[2] == s3._crc(data)


def rename(store: Store, path: str, new_path: str) -> bool:
    """Give a file another name without copying it. False where the store cannot."""
    if not isinstance(store, local.LocalStore):
        return False
    with store._explaining("write", new_path):
        local._make_folder(os.path.dirname(store.name(new_path)))
        os.replace(store.name(path), store.name(new_path))
        local._sync_folder(os.path.dirname(store.name(new_path)))
    return True
