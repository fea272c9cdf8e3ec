"""--like: the release whose config, side files and spelling a source borrows."""

import dataclasses
import functools
from collections.abc import Collection

from reshard.checkpoint.checkpoint import SOURCE, Checkpoint, Description
from reshard.checkpoint.side_files import SideFiles
from reshard.config import ModelConfig
from reshard.families.fields import MTP_KEY
from reshard.formats.hf.files import listed_keys
from reshard.formats.hf.read import mtp_layers
from reshard.formats.hf.stored_spelling import in_stored_spelling
from reshard.sources.downloads import hub_warnings
from reshard.sources.locations import Location, StoreOptions, names_a_config, side_files_at, store_at
from reshard.storage import Reader


@dataclasses.dataclass(frozen=True)
class Release:
    location: Location
    store_options: StoreOptions

    @functools.cached_property
    def side_files(self) -> SideFiles:
        return side_files_at(self.location, self.store_options, carried=True)

    @functools.cached_property
    def folder(self) -> Reader | None:
        """None where only its config is given."""
        if names_a_config(self.location):
            return None
        return store_at(self.location, self.store_options, SOURCE)

    @functools.cached_property
    def keys(self) -> Collection[str]:
        return listed_keys(self.folder) if self.folder else ()

    def lend_spelling(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.folder is None:
            return checkpoint
        model = checkpoint.model
        family = in_stored_spelling(model.family, model.arch, lambda: self.keys)
        warnings = checkpoint.warnings + hub_warnings(self.folder, self.folder.files())
        return dataclasses.replace(checkpoint, model=model._replace(family=family), warnings=warnings)

    def warn_of_mtp_layers(self, checkpoint: Checkpoint) -> Checkpoint:
        count = self._further_mtp_layers(checkpoint.model)
        if count <= 0:
            return checkpoint
        layers = "layer" if count == 1 else "layers"
        warning = f"--like has {count} MTP {layers} that the source lacks. For that, give it as --fill-from."
        return dataclasses.replace(checkpoint, warnings=[*checkpoint.warnings, warning])

    def _further_mtp_layers(self, model: Description) -> int:
        """Many configs declare MTP layers that their release lacks, so its keys decide where it has any."""
        if not model.family_name or "mtp.proj" not in model.family.names:
            return 0
        config = self.side_files.config()
        if not config:
            return 0
        declared = model.family.read(config).mtp_layers
        if max(declared, 1) <= model.arch.mtp_layers:
            return 0
        if self.keys:
            return mtp_layers(model, self.keys) - model.arch.mtp_layers
        if config.get(MTP_KEY) or ModelConfig(config).language.get(MTP_KEY):
            return declared - model.arch.mtp_layers
        return 0
