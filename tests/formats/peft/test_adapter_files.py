"""The merged model has the adapter's tokenizer and template, as transformers loads them."""

import json
import shutil

import pytest
import safetensors.torch
import transformers

import reshard
from reshard.checkpoint.side_files import REPLACED, SideFiles
from reshard.checkpoint.tokenizer.choice import choose_tokenizer
from reshard.sources.open import SourceSpec
from tests.support import golden, tiny_vision, weights
from tests.support.tokenizer import save_tokenizer

TEXT, TEMPLATE, OLD_TEMPLATE = "w5 <|turn|> w6", "{{ messages[0].content }} <|stop|>", "old"


@pytest.fixture
def folder(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    save_tokenizer(folder / "hf", "w99", OLD_TEMPLATE)
    (folder / "hf/generation_config.json").write_text('{"eos_token_id": 99, "temperature": 0.5, "do_sample": true}')
    return folder


def trained(path, template=TEMPLATE, **options):
    save_tokenizer(path, "<|stop|>", template, ["<|turn|>", "<|stop|>"], **options)


def merged(folder, adapter="peft"):
    result = reshard.convert(folder / "hf", folder / "out", "hf", adapter=folder / adapter)
    return transformers.AutoTokenizer.from_pretrained(folder / "out"), result


@pytest.mark.parametrize(
    ("adapter", "place"),
    [
        ("peft", "peft"),
        ("adapter", "adapter"),
        ("adapter/iter_0000001", "adapter"),
        ("adapter", "adapter/iter_0000001/tokenizer"),
    ],
)
def test_its_tokens_end_and_template_win(folder, adapter, place):
    trained(folder / place)
    (folder / place / "README.md").write_text("An adapter")
    tokenizer, result = merged(folder, adapter)
    assert (tokenizer.encode(TEXT), tokenizer.eos_token_id, tokenizer.chat_template) == ([5, 100, 6], 101, TEMPLATE)
    generation = transformers.GenerationConfig.from_pretrained(folder / "out")
    assert (generation.eos_token_id, generation.temperature) == ([101, 99], 0.5)
    assert "token 101" in result.warnings[-1]
    assert not (folder / "out/README.md").exists()


def test_they_survive_megatron(folder):
    trained(folder / "peft")
    reshard.convert(folder / "hf", folder / "mcore", "megatron", adapter=folder / "peft")
    reshard.convert(folder / "mcore", folder / "out", "hf")
    assert transformers.AutoTokenizer.from_pretrained(folder / "out").encode(TEXT) == [5, 100, 6]


def test_no_file_of_the_base_outranks_them(folder):
    stale = {
        "special_tokens_map.json": '{"eos_token": "w99"}',
        "added_tokens.json": '{"<old>": 100}',
        "vocab.json": "{}",
        "merges.txt": "",
        "additional_chat_templates/tool_use.jinja": "old",
    }
    (folder / "hf/additional_chat_templates").mkdir()
    for name, text in stale.items():
        (folder / "hf" / name).write_text(text)
    trained(folder / "peft", embedded=True)
    tokenizer, _ = merged(folder)
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.chat_template) == (102, 101, TEMPLATE)
    listed = weights.config(folder / "out", "reshard.json")["dropped"][REPLACED]["keys"]
    assert listed == sorted([*stale, "chat_template.jinja"])


@pytest.mark.parametrize("embedded", [False, True])
def test_with_no_template_of_its_own_the_bases_stays(folder, embedded):
    save_tokenizer(folder / "hf", "w99", OLD_TEMPLATE, embedded=embedded)
    trained(folder / "peft", None)
    assert merged(folder)[0].chat_template == OLD_TEMPLATE


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [("chat_template.jinja", TEMPLATE), ("chat_template.json", json.dumps({"chat_template": TEMPLATE}))],
    ids=["jinja", "json"],
)
def test_a_template_alone_keeps_the_bases_tokenizer(folder, name, text, embedded):
    save_tokenizer(folder / "hf", "w99", OLD_TEMPLATE, embedded=embedded)
    (folder / "peft" / name).write_text(text)
    tokenizer, result = merged(folder)
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (99, TEMPLATE)
    assert "eos_token_id" not in " ".join(result.warnings)


def test_a_vision_models_processor_gets_the_template_too(tmp_path):
    model = SourceSpec(tiny_vision.save(tmp_path / "vl", "qwen2_5_vl")).open().model
    base = model.side_files.with_made({"chat_template.json": b'{"chat_template": "old"}'})
    own = SideFiles(made={"tokenizer_config.json": json.dumps({"chat_template": TEMPLATE}).encode()})
    files = choose_tokenizer(base, model.arch, adapter=own).files
    assert {name: files[name] for name in files if "template" in name} == {"chat_template.jinja": TEMPLATE.encode()}


def test_with_no_generation_config_the_end_goes_in_the_config(folder):
    (folder / "hf/generation_config.json").unlink()
    weights.edit_config(folder / "hf", eos_token_id=99)
    trained(folder / "peft")
    merged(folder)
    assert transformers.AutoModelForCausalLM.from_pretrained(folder / "out").generation_config.eos_token_id == [101, 99]


def test_a_tokenizer_with_more_tokens_than_rows_is_refused_and_both_remedies_work(folder):
    rows = weights.config(folder / "hf")["vocab_size"]
    trained(folder / "peft", words=rows)
    with pytest.raises(reshard.InputError, match=f"has {rows + 2} tokens, but the base has only {rows} rows"):
        merged(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")
    model.resize_token_embeddings(rows + 2, mean_resizing=False)
    model.save_pretrained(folder / "resized")
    assert reshard.inspect(folder / "resized", adapter=folder / "peft").vocab_size == rows + 2
    for path in (folder / "peft").glob("tokenizer*"):
        path.unlink()
    assert len(merged(folder)[0]) == 100


@pytest.mark.parametrize("embedded", [False, True])
def test_a_padding_token_with_no_row_does_not_stop_the_merge(folder, embedded):
    rows = weights.config(folder / "hf")["vocab_size"]
    save_tokenizer(folder / "peft", "w99", TEMPLATE, ["[PAD]"], embedded, words=rows)
    weights.edit_config(folder / "peft", "tokenizer_config.json", pad_token="[PAD]")
    tokenizer, result = merged(folder)
    assert (len(tokenizer), tokenizer.chat_template) == (100, TEMPLATE)
    assert "only for padding" in result.warnings[-1]


def test_tables_that_were_resized_need_a_resized_base(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")
    table = model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False).weight.detach()
    model.save_pretrained(folder / "resized")
    path = folder / "peft/adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(tensors | {"base_model.model.model.embed_tokens.weight": table * 2}, path)
    with pytest.raises(reshard.InputError, match="save the base after the same resize_token_embeddings"):
        merged(folder)
    reshard.convert(folder / "resized", folder / "out", "hf", adapter=folder / "peft")
    assert weights.same_bits(weights.load(folder / "out")["model.embed_tokens.weight"], table * 2)


def test_its_settings_must_be_json(folder):
    trained(folder / "peft")
    (folder / "peft/tokenizer_config.json").write_text('{"eos_token": "<|stop|>",}')
    with pytest.raises(reshard.InputError, match=r"tokenizer_config\.json is not valid JSON"):
        merged(folder)


def test_a_trainers_folder_names_the_adapters_in_it(folder):
    shutil.copytree(folder / "peft", folder / "run/checkpoint-5")
    shutil.copytree(folder / "peft", folder / "run/checkpoint-9")
    with pytest.raises(reshard.InputError, match=r"'checkpoint-9'.*'checkpoint-5'. Give one of those folders"):
        merged(folder, "run")


def test_every_file_that_decided_the_result_is_listed(folder):
    trained(folder / "adapter")
    trained(folder / "peft")
    side = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}

    def listed(adapter):
        overlay = SourceSpec(folder / "hf", adapter=folder / adapter).open().overlays["adapter"]
        for path, info in overlay.files.items():
            assert len(overlay.store.read(path, 0, *info)) == info.size
        return {path for path in overlay.files if not path.endswith(".distcp")}

    assert listed("peft") == {"adapter_config.json", "adapter_model.safetensors", *side}
    iteration = {".metadata", "common.pt", "../args.json", *(f"../{name}" for name in side)}
    assert listed("adapter/iter_0000001") == iteration
    assert listed("adapter") == iteration | {"../latest_checkpointed_iteration.txt"}


def test_a_rerun_notices_swifts_alpha(folder):
    merged(folder, "adapter")
    weights.edit_config(folder / "adapter", "args.json", lora_alpha=1)
    with pytest.raises(reshard.InputError, match="--adapter"):
        merged(folder, "adapter")
