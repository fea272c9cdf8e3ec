"""The signs that download tools leave beside a file that is not whole.

Some tools give a file its full size at once and fill it in, so its header and its size prove nothing.
"""

import posixpath
import re
from collections.abc import Collection, Mapping

from reshard.checkpoint.side_files import SideFiles
from reshard.containers.documents import refuse_pointer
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
_HUB_FOLDER = ".cache/huggingface/"  # what `hf download --local-dir` keeps for itself
_HUB_RECORD = _HUB_FOLDER + "download/{}.metadata"  # its first line is the commit that the file came from
_HUB_SNAPSHOT = re.compile(r".*/snapshots/[0-9a-f]{40}")
_HUB_SIGN = ".incomplete"
_WEIGHTS = re.compile(
    r"(?!consolidated)[^/]*\.(safetensors|distcp)(\.index\.json)?|common\.pt|\.metadata|(mp_rank_[\d_]+|model)/.*"
)
_SAFETENSORS = re.compile(r"(adapter_)?model[^/]*\.safetensors")
_OLDER_WEIGHTS = re.compile(r"(pytorch|adapter)_model[^/]*\.bin(\.index\.json)?")  # read only where the others are not
_VOCABULARY = re.compile(
    r"((huggingface|tokenizer)/)?(tokenizer(_config)?|tiktoken|tekken|vocab|merges)\.(json|model|txt)"
)
_POINTER_SIZES = range(120, 150)
_TAIL = 256


def check_download(store: Reader, files: Mapping[str, FileInfo], weights: bool = True) -> list[str]:
    """Refuse a folder whose side files are unfinished, or its `weights`. Returns a warning if a sign names no file."""
    awaited = _awaited(files)
    if awaited:
        needed = _needed(store, files, awaited.values(), weights)
        for sign, path in sorted(awaited.items()):
            if path in needed:
                raise InputError(
                    f"{store.url} is an unfinished download: {sign!r} shows that {path!r} is not whole. Finish it. If "
                    f"that file has been downloaded since, remove {sign!r}."
                )
    if weights and not store.remote:
        control = f"{posixpath.basename(store.url)}.aria2"  # aria2 has one for a whole folder
        above = store.child("..")
        if not above.remote and above.get(control):  # a target's forecast is in memory, but may be of a bucket
            raise InputError(f"{store.url} is an unfinished download: {control!r} lies beside it. Finish it.")
    for path in filter(_VOCABULARY.fullmatch, files):
        _check_vocabulary(store, path, files[path])
    _require_one_revision(store, files)
    return hub_warnings(store, files)


def _require_one_revision(store: Reader, files: Mapping[str, FileInfo]) -> None:
    """Refuse a folder whose update from the Hub stopped part of the way. Its shards fit, and are of two models."""
    signs = _hub_signs(files)
    if not signs:
        return
    file_of_commit = {}
    for path in files:
        if record := files.get(_HUB_RECORD.format(path)):
            lines = store.read(_HUB_RECORD.format(path), 0, *record).splitlines()
            if lines:
                file_of_commit[bytes(lines[0])] = path
    if len(file_of_commit) > 1:
        first, second, *_ = file_of_commit.values()
        raise InputError(
            f"{store.url} is an unfinished download: {first!r} and {second!r} are of different revisions. Run "
            f"`hf download` again. If that has finished since, remove {min(signs)!r} and any like it."
        )


def _hub_signs(files: Collection[str]) -> list[str]:
    return [path for path in files if path.startswith(_HUB_FOLDER) and path.endswith(_HUB_SIGN)]


def hub_warnings(store: Reader, files: Mapping[str, FileInfo]) -> list[str]:
    """A warning, if a download from the Hub has stopped here. Its signs do not show which file they stand for.

    It moves a file into place only when that is whole, so no file is ever cut short or filled with zeros.
    """
    signs = _hub_signs(files)
    if not store.remote and _HUB_SNAPSHOT.fullmatch(store.url):
        blobs = store.child("../../blobs").files()
        signs += [f"../../blobs/{name}" for name in blobs if name.endswith(_HUB_SIGN)]
    if not signs:
        return []
    return [
        f"{store.name(min(signs))} is left from a download that stopped, so a side file may be absent. "
        "Run `hf download` again to be sure."
    ]


def _awaited(files: Mapping[str, FileInfo]) -> dict[str, str]:
    """For each sign among the files, the file that it stands for."""
    awaited = {}
    for sign in files:
        if _is_plain_weights(sign) or sign.startswith(_HUB_FOLDER):  # a run may have tens of thousands
            continue
        if path := _stands_for(sign, files):
            awaited[sign] = path
    return awaited


def _is_plain_weights(path: str) -> bool:
    in_a_tools_folder = "/." in f"/{path}" or "download/" in path
    return path.endswith((".safetensors", ".distcp", ".pt")) and not in_a_tools_folder


def _stands_for(sign: str, files: Collection[str]) -> str | None:
    """The unfinished file that this one is the sign of, if it is a sign."""
    for pattern, is_weak in _PATTERNS:
        match = pattern.fullmatch(sign)
        if match is None:
            continue
        path = match["folder"] + match["name"]
        if is_weak and (path in files or not _ESSENTIAL.search(match["name"])):
            return None
        return path
    if sign.startswith(_MODELSCOPE):
        return sign.removeprefix(_MODELSCOPE)
    return None


def _needed(store: Reader, files: Mapping[str, FileInfo], awaited: Collection[str], weights: bool) -> set[str]:
    """The files that would be read or copied. Other copies of the weights may stay unfinished: people stop those."""
    when_finished = {**dict.fromkeys(awaited, FileInfo(0, "")), **files}
    side_files = SideFiles.among(store, when_finished)
    needed = {*side_files, *possibly_carried(side_files.unsorted)}
    if not weights:
        return needed
    needed.update(filter(_WEIGHTS.fullmatch, awaited))
    if not any(map(_SAFETENSORS.fullmatch, when_finished)):
        needed.update(filter(_OLDER_WEIGHTS.fullmatch, awaited))
    return needed


def _check_vocabulary(store: Reader, path: str, info: FileInfo) -> None:
    """Refuse a tokenizer that is not whole. curl and wget leave no sign but a short file, and git a pointer."""
    if info.size in _POINTER_SIZES:
        refuse_pointer(store.read(path, 0, *info), store.name(path))
    if path.endswith(".json") and _is_cut_short(store, path, info):
        raise InputError(f"{store.name(path)} is cut short at {info.size} bytes. Copy or download it again.")


def _is_cut_short(store: Reader, path: str, info: FileInfo) -> bool:
    """Whether a JSON file is empty, or opens an object that its end does not close."""
    if not info.size:
        return True
    size = min(info.size, _TAIL)
    tail = store.read(path, info.size - size, size, info.version).rstrip(b" \t\r\n")
    return not tail.endswith(b"}") and store.read(path, 0, 1, info.version) == b"{"
