"""A real tokenizer, of the words w0, w1 and so on."""

import tokenizers
import transformers

from tests.support import weights


def save_tokenizer(path, end, template, added=(), embedded=False, words=100):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(words)}, "w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens(list(added))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token=end, unk_token="w0")
    tokenizer.chat_template = None if embedded else template
    tokenizer.save_pretrained(path)
    if embedded:  # as transformers 4 saves it
        (path / "chat_template.jinja").unlink(missing_ok=True)
        weights.edit_config(path, "tokenizer_config.json", chat_template=template)
