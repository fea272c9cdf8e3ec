"""The signs that download tools leave beside a file that is not whole.

Some tools give a file its full size at once and fill it in, so its header and its size prove nothing.
"""

import base64
import hashlib
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping

from reshard.checkpoint.side_files import SideFiles
from reshard.containers.documents import json_object, refuse_pointer
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.sources.other_weights import possibly_carried
from reshard.storage import FileInfo, Reader

_NAME = r"(?P<name>[^/]*\.(?:safetensors|bin|pt|distcp|metadata|json|yaml|model|tiktoken|txt|jinja|py))"
# How each tool names the sign, where {} is the file's name.
_SIGNS = (
    r"{}\.(aria2|st|lftp-pget-status)",  # aria2, axel and lftp keep one beside the file itself
    r"{}\.(incomplete|part|crdownload|opdownload|download(/.*)?|filepart|!qB|!ut)",  # browsers, WinSCP, torrents
    r"{}(\.[0-9a-z]{{8}})?\.partial",  # rclone
    r"{}_\.gstmp",  # gsutil, gcloud
    r"{}\.part\.minio",  # mc
    r"\.azDownload-[0-9a-f-]{{36}}-{}",  # azcopy
    r"(\.~tmp~|\.rsync-partial)/{}",
)
# A backup may be named like these, so they count only for weights, configs and tokenizers that are absent.
_WEAK_SIGNS = (
    r"{}\.[0-9A-Fa-f]{{8}}",  # the AWS CLI, boto3
    r"{}[0-9]{{6,10}}",  # s5cmd
    r"\.{}\.[0-9A-Za-z]{{6}}",  # rsync
    r"{}\.(tmp|temp)",
)
_PATTERNS = [
    (re.compile(rf"(?:\._____temp/)?(?P<folder>(?:[^/]+/)*?){sign.format(_NAME)}"), sign in _WEAK_SIGNS)
    for sign in _SIGNS + _WEAK_SIGNS
]
_ESSENTIAL = re.compile(r"\.(safetensors|bin|pt|distcp|jinja)|(config|tokenizer|vocab)\.json$|\.model$|^merges")
_MODELSCOPE = "._____temp/"
_HUB = ".cache/huggingface/download/"
_HUB_TREES = ".cache/huggingface/trees/"
_HUB_SNAPSHOT = re.compile(r".*/snapshots/([0-9a-f]{40})")
_WEIGHTS = re.compile(
    r"(?!consolidated)[^/]*\.(safetensors|distcp)(\.index\.json)?|common\.pt|\.metadata|(mp_rank_[\d_]+|model)/.*"
)
_OLDER_WEIGHTS = re.compile(r"(pytorch|adapter)_model[^/]*\.bin(\.index\.json)?")  # read only where the others are not
_VOCABULARY = re.compile(
    r"((huggingface|tokenizer)/)?(tokenizer(_config)?|tiktoken|tekken|vocab|merges)\.(json|model|txt)"
)
_POINTER_SIZES = range(120, 150)
_TAIL = 256


def check_download(store: Reader, files: Mapping[str, FileInfo], weights: bool = True) -> list[str]:
    """Refuse a folder whose weights or side files are unfinished. Returns warnings of signs that name no file."""
    signs = dict(_signs(store, files))
    needed = _needs(store, files, set(filter(None, signs.values())), weights) if signs else bool
    for sign, path in sorted(signs.items()):
        if path and needed(path):
            raise InputError(
                f"{store.url} is an unfinished download: {sign!r} shows that {path!r} is not whole. Finish it. If "
                f"that file has been downloaded since, remove {sign!r}."
            )
    if weights and not store.remote and store.child("..").get(control := f"{posixpath.basename(store.url)}.aria2"):
        raise InputError(f"{store.url} is an unfinished download: {control!r} lies beside it. Finish it.")
    for path in filter(_VOCABULARY.fullmatch, files):
        _check_vocabulary(store, path, files[path])
    return [
        f"{store.name(sign)} is left from a download that stopped, so a side file may be absent."
        for sign in sorted(signs)
        if not signs[sign]
    ][:1]


def _needs(store: Reader, files: Mapping[str, FileInfo], awaited: set[str], weights: bool) -> Callable[[str], bool]:
    """Other copies of the weights may stay unfinished: people stop such downloads on purpose."""
    finished = {**dict.fromkeys(awaited, FileInfo(0, "")), **files}
    side_files = SideFiles.among(store, finished)
    carried = {*side_files, *possibly_carried(side_files.unsorted)}
    older = not any(re.fullmatch(r"(adapter_)?model[^/]*\.safetensors", path) for path in finished)
    kinds = [_WEIGHTS, *[_OLDER_WEIGHTS] * older] * weights
    return lambda path: path in carried or any(kind.fullmatch(path) for kind in kinds)


def _signs(store: Reader, files: Mapping[str, FileInfo]) -> Iterator[tuple[str, str | None]]:
    """Each sign, and the file that it stands for, if that can be told."""
    yield from _hub_signs(store, files)
    yield from _snapshot_signs(store, files)
    for sign in files:
        plain = sign.endswith((".safetensors", ".distcp", ".pt")) and "/." not in f"/{sign}" and "download/" not in sign
        if plain or sign.startswith(_HUB):  # a run may have tens of thousands
            continue
        for pattern, weak in _PATTERNS:
            if found := pattern.fullmatch(sign):
                path = found["folder"] + found["name"]
                if not weak or (path not in files and _ESSENTIAL.search(found["name"])):
                    yield sign, path
                break
        else:
            if sign.startswith(_MODELSCOPE):
                yield sign, sign.removeprefix(_MODELSCOPE)


def _hub_signs(store: Reader, files: Mapping[str, FileInfo]) -> Iterator[tuple[str, str | None]]:
    """`hf download --local-dir` writes to STEM.ETAG.incomplete, and a later run may leave that behind for good."""
    signs = [path for path in files if path.startswith(_HUB) and path.endswith(".incomplete")]
    if not signs:
        return
    names = {
        *files,
        *(path.removeprefix(_HUB).rpartition(".")[0] for path in files if path.startswith(_HUB) and path not in signs),
    }
    names.update(name for path in files if path.startswith(_HUB_TREES) for name in _tree(store, path))
    stems = {}
    for name in names:
        folder, slash, last = name.rpartition("/")
        digest = hashlib.sha1(f"{last}.metadata".encode(errors="replace"), usedforsecurity=False).digest()
        stems[f"{_HUB}{folder}{slash}{base64.urlsafe_b64encode(digest).decode()}"] = name
        stems[_HUB + name] = name  # as older releases have it
    for sign in signs:
        shorter = (sign.rsplit(".", cut)[0] for cut in (1, 2, 3))
        path = next((stems[stem] for stem in shorter if stem in stems), None)
        if path not in files:
            yield sign, path
        elif (etag := (store.get(f"{_HUB}{path}.metadata") or b"").split()[1:2]) and etag[0].decode(
            "latin1"
        ) not in sign:
            yield sign, path  # the file is of another revision


def _snapshot_signs(store: Reader, files: Mapping[str, FileInfo]) -> Iterator[tuple[str, str]]:
    """In the Hub's cache, a snapshot gets its link to a file once the blob is whole."""
    if store.remote or not (snapshot := _HUB_SNAPSHOT.fullmatch(store.url)):
        return
    repository = store.child("../..")
    blobs = {name.partition(".")[0]: name for name in repository.child("blobs").files() if name.endswith(".incomplete")}
    for path, entry in _tree(repository, f"trees/{snapshot[1]}.json").items() if blobs else ():
        etag = str(fields(entry).get("lfs_sha256") or fields(entry).get("blob_id"))
        if etag in blobs and path not in files:
            yield f"../../blobs/{blobs[etag]}", path


def _tree(store: Reader, path: str) -> dict[str, object]:
    """The files of a revision, where huggingface_hub has kept their list."""
    try:
        return fields(json_object(store.get(path) or b"{}", path).get("files"))
    except InputError:
        return {}


def _check_vocabulary(store: Reader, path: str, info: FileInfo) -> None:
    """A tokenizer is copied unread. curl and wget leave no sign but a file that is cut short, and git a pointer."""
    if info.size in _POINTER_SIZES:
        refuse_pointer(store.read(path, 0, *info), store.name(path))
    if path.endswith(".json"):
        size = min(info.size, _TAIL)
        tail = store.read(path, info.size - size, size, info.version).rstrip(b" \t\r\n")
        if not size or (not tail.endswith(b"}") and store.read(path, 0, 1, info.version) == b"{"):
            raise InputError(f"{store.name(path)} is cut short at {info.size} bytes. Copy or download it again.")
