"""A file of named tensors, in safetensors or as torch.save wrote a state dict."""

from reshard.containers import safetensors, torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.storage import FileInfo, Reader


def file_arrays(store: Reader, path: str, info: FileInfo) -> dict[str, Blob]:
    if path.endswith(".safetensors"):
        return safetensors.read_header(store, path, info).arrays
    archive = torchzip.read_archive(store, path, info)
    state = archive.value
    if not isinstance(state, dict) or not all(isinstance(value, unpickle.Tensor) for value in state.values()):
        raise InputError(f"{store.name(path)} is not a plain state dict. Save the model with save_pretrained.")
    return {str(key): archive.blob(tensor) for key, tensor in state.items()}
