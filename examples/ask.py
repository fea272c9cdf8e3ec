"""Answer a question straight from a training checkpoint, with transformers. Nothing is exported.

python examples/ask.py CHECKPOINT "What is reshard?" --model HF_DIR
"""

import argparse

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

import reshard


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="in any format that reshard reads")
    parser.add_argument("question")
    parser.add_argument("--model", required=True, help="a Hugging Face folder, for its config and tokenizer")
    options = parser.parse_args()

    with reshard.open(options.checkpoint, like=options.model) as checkpoint:
        config = AutoConfig.for_model(**checkpoint.config)
        weights = dict(checkpoint.items())
    model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(None, config=config, state_dict=weights)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    print(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
