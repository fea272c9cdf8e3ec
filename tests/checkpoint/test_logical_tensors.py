import dataclasses

from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.tensors import LORA_A, LORA_B, LogicalTensor, Operand, Stored, StoredView
from reshard.containers.blob import Blob
from reshard.dtypes import SIZE
from reshard.edits.selection import TensorSelection
from reshard.encodings.fp8 import BlockFp8
from reshard.ops.average import Mean
from reshard.ops.lora import Lora
from reshard.sources.open import SourceSpec
from tests.support import tiny


def blob(path, shape, dtype="bf16"):
    return Blob(path, 0, shape[0] * shape[1] * SIZE[dtype], dtype, shape)


def plain(path, shape, overlay=""):
    return LogicalTensor((Stored("bf16", shape, ("", blob(path, shape))),), overlay=overlay)


def quantised_with_a_copy_of_its_scales(name):
    inventory = Inventory("folder")
    inventory.add_whole("codes", blob("codes", (8, 4), "fp8"), name, (8, 4))
    for key in ("scales", "copy"):
        inventory.add_whole(key, blob(key, (1, 1), "fp32"), f"{name}#scales", (1, 1))
    shapes = {name: (8, 4), f"{name}#scales": (1, 1)}
    return inventory.tensors(shapes, "", str, encodings={name: BlockFp8()})[name]


def adapted(tensor):
    a = Operand(LORA_A, plain("a", (2, 4), "adapter"), by_row=False)
    b = Operand(LORA_B, plain("b", (8, 2), "adapter"))
    return tensor.updated(Lora(2, 1.0), a, b)


def test_a_new_name_reaches_the_scales_the_replicas_and_the_factors():
    tensors = {"old": adapted(quantised_with_a_copy_of_its_scales("old"))}
    view = StoredView(TensorSelection(lambda name: "new").tensors(tensors))
    assert list(view.tensors) == ["new", "new#scales", "new#lora_a", "new#lora_b"]
    assert [stored.parts[0].piece.tensor for stored in view.tensors.values()] == list(view.tensors)
    assert [(replica.key, replica.part.piece.tensor) for replica in view.replicas] == [("copy", "new#scales")]


def test_an_operand_keeps_its_own_encoding_updates_and_stores():
    second = adapted(quantised_with_a_copy_of_its_scales("w")).in_overlays({"": "second", "adapter": "its adapter"})
    view = StoredView({"w": plain("first", (8, 4)).updated(Mean((0.5, 0.5)), Operand("#2", second))})
    assert {name: (owner.name, owner.tensor.overlay) for name, owner in view.owners.items()} == {
        "w": ("w", ""),
        "w#2": ("w#2", "second"),
        "w#2#scales": ("w#2", "second"),
        "w#2#lora_a": ("w#2#lora_a", "its adapter"),
        "w#2#lora_b": ("w#2#lora_b", "its adapter"),
    }
    assert {owner.root for owner in view.owners.values()} == {"w"}


def test_cutting_rows_spares_only_the_factor_that_does_not_go_by_row():
    view = StoredView({"embed": adapted(plain("embed", (8, 4))).first_rows(1)})
    shapes = {name: stored.shape for name, stored in view.tensors.items()}
    assert shapes == {"embed": (1, 4), "embed#lora_a": (2, 4), "embed#lora_b": (1, 2)}


def test_the_stored_tensors_follow_an_edit_and_leave_its_source_alone(tmp_path):
    source = SourceSpec(tiny.save(tmp_path, "llama")).open()
    names = list(source.stored)
    edited = dataclasses.replace(source, tensors={"table": source.tensors["embed"]})
    assert list(edited.stored) == ["table"]
    assert list(source.stored) == names
