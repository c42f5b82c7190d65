"""Tiny tokenizers with chat templates in five common styles, and conversations for them.

Run in a Python that has transformers, this writes chats.json: the ids that `apply_chat_template` gives for each.
"""

import json
import tempfile
from pathlib import Path

CHATML = """\
{% for turn in messages %}
{{ '<|im_start|>' ~ turn.role ~ '\\n' }}
{%- if turn.role == 'assistant' %}{% generation %}{{ turn.content ~ '<|im_end|>' }}{% endgeneration %}
{%- else %}{{ turn.content ~ '<|im_end|>' }}{% endif %}
{{ '\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

LLAMA3 = """\
{%- macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n\\n' }}{% endmacro %}
{{- bos_token ~ header('system') ~ {'era': strftime_now('%Y')[:2], 'sign': "<é'"} | tojson }}
{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}<|eot_id|>
{%- for turn in messages %}
    {%- if turn.role == 'system' %}{% continue %}{% endif %}
    {{- header(turn.role) ~ turn.content | trim }}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

MISTRAL = """\
{%- set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join %}
{{- bos_token }}
{%- for turn in messages if turn.role != 'system' %}
    {%- if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('the speakers take turns') }}{% endif %}
    {%- if turn.role == 'user' %}[INST] {{ system ~ '\\n\\n' if system and loop.first }}{{ turn.content }}[/INST]
    {%- else %} {{ turn.content.strip() ~ eos_token }}{% endif %}
{%- endfor %}"""

GEMMA = """\
{{- bos_token }}
{%- for turn in messages %}
    {{- '<start_of_turn>' ~ {'assistant': 'model'}.get(turn.role, 'user') ~ '\\n' }}
    {%- for part in ([{'text': turn.content}] if turn.content is string else turn.content) %}
        {{- part.text | trim }}
    {%- endfor %}
    {{- '<end_of_turn>\\n' }}
{%- endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt }}"""

# Only the reply that ends the conversation keeps its reasoning.
QWEN3 = """\
{%- for turn in messages %}
    {%- set text = turn.content.replace('/quiet', '') %}
    {%- if turn.role == 'assistant' %}
        {%- set thought = text.rpartition('</think>')[0].replace('<think>', '').strip() %}
        {%- set text = text.split('</think>')[-1].lstrip('\\n') %}
        {%- if loop.last %}{% set text = '<think>\\n' ~ thought ~ '\\n</think>\\n\\n' ~ text %}{% endif %}
    {%- endif %}
    {{- '<|im_' ~ 'start|>' ~ turn.role ~ '\\n' ~ text ~ '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""

# Each style's template, whether its tokenizer is byte-level, its special tokens (start and end first), and its other
# added tokens.
STYLES = {
    "chatml": (CHATML, True, ["<|begin|>", "<|endoftext|>"], ["<|im_start|>", "<|im_end|>"]),
    "llama3": (LLAMA3, True, ["<|begin|>", "<|end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], []),
    "mistral": (MISTRAL, False, ["<s>", "</s>", "[INST]", "[/INST]"], []),
    "gemma": (GEMMA, False, ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"], ["<table>", "\n\n"]),
    "qwen3": (QWEN3, True, ["<|endoftext|>", "<|im_end|>", "<|im_start|>"], ["<think>", "</think>"]),
}


def turns(*contents, system=None):
    """A conversation in which the user and the assistant take turns."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


CONVERSATIONS = [
    turns("Hi", "the end"),
    turns("\nthe a<b> [c] ", "\nthe é😀\n", " <table>\n\n|> ", "", system=" Be brief <"),
    turns("Why? /quiet", "<think>\nso\n</think>\n\nthe one", "", "<think>a</think>the other"),
]


def _byte_characters():
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]


def _pipeline(byte_level, special, plain):
    """Its merges reach across the edge of a message: two line breaks, and a space before a word."""
    if byte_level:
        pieces = _byte_characters()
        merges = [["Ċ", "Ċ"], ["t", "h"], ["th", "e"], ["Ġ", "the"]]
        stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        decoder = stage
    else:  # as in SentencePiece, the markers are pieces of the model too, and text can be merged into one
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127))]
        merges = [["t", "h"], ["th", "e"], ["▁", "the"]]
        merges += [[special[1][:length], special[1][length]] for length in range(1, len(special[1]))]
        stage = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
        steps += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
        decoder = {"type": "Sequence", "decoders": steps}
    names = dict.fromkeys([*pieces, *map("".join, merges), *special, *plain])
    ids = {name: token_id for token_id, name in enumerate(names)}
    flags = {"single_word": False, "lstrip": False, "normalized": False}
    added = [
        {"id": ids[name], "content": name, "special": name in special, "rstrip": name == "[INST]", **flags}
        for name in special + plain
    ]
    vocab = {name: token_id for name, token_id in ids.items() if not (byte_level and name in special + plain)}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": not byte_level}
    return {"version": "1.0", "added_tokens": added, "pre_tokenizer": stage, "decoder": decoder, "model": model}


def files(style, template=None):
    """The files of a style's tokenizer, by name."""
    own_template, byte_level, special, plain = STYLES[style]
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": special[0],
        "eos_token": special[1],
        "chat_template": own_template if template is None else template,
    }
    content = {"tokenizer.json": _pipeline(byte_level, special, plain), "tokenizer_config.json": settings}
    return {name: json.dumps(value).encode() for name, value in content.items()}


def main():
    import transformers

    answers = {}
    for style in STYLES:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files(style).items():
                (Path(folder) / name).write_bytes(content)
            apply = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
        answers[style] = [
            {
                "whole": apply(messages, return_dict=False),
                "prompt": apply(messages[:-1], add_generation_prompt=True, return_dict=False),
            }
            for messages in CONVERSATIONS
        ]
    Path(__file__).with_name("chats.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
