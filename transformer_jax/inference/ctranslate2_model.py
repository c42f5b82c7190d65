"""`CTranslate2Model`: a CTranslate2 export at work on text."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from transformer_jax import files
from transformer_jax.engine import Update
from transformer_jax.errors import InputError, first_line
from transformer_jax.inference import translate
from transformer_jax.inference.checks import check_is_list, checked_path, checked_text
from transformer_jax.inference.generate import token_bans
from transformer_jax.inference.search import Search
from transformer_jax.storage import native
from transformer_jax.storage.ctranslate2 import exporting
from transformer_jax.tasks import Prompt, Translation, task_for
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tasks.texts import line_number

BATCH_TOKENS = 2048  # of the sources that are translated together
# Options of `translate_batch` that would put the results out of line with the sentences, hide how they ended, or ask
# for more than the one text that a line gets.
FIXED_OPTIONS = ("target_prefix", "end_token", "asynchronous", "num_hypotheses")
FIXED_START = "return_"  # and all that start so


class CTranslate2Model:
    """A CTranslate2 export that treats text as `Model.translate` does: prefixes, languages, sentences, placeholders.

    Args:
        folder: One that `export --format ctranslate2` wrote.
        **options: Those of `ctranslate2.Translator`, such as `compute_type="int8"` or `device="cuda"`.
    """

    def __init__(self, folder: str | os.PathLike, **options: Any) -> None:
        path = files.absolute(checked_path(folder, "the folder"))
        if not (files.is_local(path) and exporting.is_export(path)):
            raise InputError(f"{folder} is not a local folder that `export --format ctranslate2` wrote")
        exporting.require_library()
        import ctranslate2

        description = native.read_description(path)
        self.tokenizer = native.read_tokenizer(path, description)
        self.decode = description.decode
        self.prefixes = description.prefixes
        try:
            self.translator = ctranslate2.Translator(str(path), **options)
        except TypeError:
            raise InputError(f"ctranslate2.Translator does not take these options: {options}") from None
        except (RuntimeError, ValueError) as error:
            raise InputError(f"CTranslate2 cannot open {folder}: {first_line(error)}") from None
        self._config = description.model
        self._names = exporting.token_names(self.tokenizer, description.model.vocab_size)
        self._ids = {name: token for token, name in enumerate(self._names)}

    def translate(
        self,
        lines: Iterable[str],
        beams: int | None = None,
        prefix: str = "",
        *,
        source_language: str = "",
        target_language: str = "",
        split_sentences: bool | None = None,
        skip_bad_lines: bool = False,
        **options: Any,
    ) -> list[str]:
        """One translation for each line, in order. Further `options` go to CTranslate2's `translate_batch`."""
        if fixed := [name for name in options if name in FIXED_OPTIONS or name.startswith(FIXED_START)]:
            raise InputError(f"{fixed[0]} cannot be set here: to set it, call this model's `translator` yourself")
        task = task_for(self._config, self.tokenizer)
        assert isinstance(task, Translation)
        task = task.in_direction(source_language, target_language)
        search = Search.of(self.decode, beams, {})
        prefixes = Prefixes(checked_text(prefix, "the prefix"), self.prefixes)
        reader = task.reader(prefixes, self.decode.split_sentences, split_sentences)
        check_is_list(lines)
        lines = list(lines)

        def decoder(prompts: Sequence[Prompt], _: Sequence[bool]) -> list[Update]:
            return self._search(task, search, prompts, options) if prompts else []

        searched = translate.search_lines(decoder, task, lines, reader, line_number, warn=True, skips=skip_bad_lines)
        translated = [line if sentences else "" for line, sentences in zip(lines, searched, strict=True)]
        translate.warn_unknown(task, translated, reader, line_number)
        return [output.text for output in translate.outputs_of(task, searched)]

    def _search(
        self, task: Translation, search: Search, prompts: Sequence[Prompt], options: dict[str, Any]
    ) -> list[Update]:
        """Each source's best hypothesis."""
        added = exporting.added_tokens(self.tokenizer)
        sources = [prompt.tokens[added.source_start : len(prompt.tokens) - added.source_end] for prompt in prompts]
        target_start = [None if added.decoder_start else prompts[0].start_token, prompts[0].forced_token]
        target_prefix = [token for token in target_start if token is not None]
        limits = [options.get("max_decoding_length") or search.length_limit(task, prompt) for prompt in prompts]

        decode = search.decode
        bans = token_bans(self.tokenizer.generation)  # those of a single token in any place are in the weights
        defaults = {
            "beam_size": decode.beams,
            "end_token": list(prompts[0].end_ids),
            "return_end_token": True,
            "max_input_length": 0,  # a source that is too long has been refused
            "max_decoding_length": max(limits),
            "min_decoding_length": decode.min_tokens,
            "no_repeat_ngram_size": decode.no_repeat_ngram_size,
            "repetition_penalty": decode.repetition_penalty,
            "suppress_sequences": list(map(self._named, bans.bad_words)),
            "max_batch_size": BATCH_TOKENS,
            "batch_type": "tokens",
        }
        if decode.length_penalty is not None:
            defaults["length_penalty"] = decode.length_penalty
        settings = defaults | options
        try:
            outputs = self._translate_batch(sources, [target_prefix] * len(sources), settings)
            banned = set(bans.begin_suppress_tokens)
            first = 0 if prompts[0].forced_token is None else 1  # the place of the first token that the model chooses
            if wrong := [index for index, tokens in enumerate(outputs) if banned & set(tokens[first : first + 1])]:
                again = self._begin_without(banned, first, [sources[index] for index in wrong], target_prefix, settings)
                for index, tokens in zip(wrong, again, strict=True):
                    outputs[index] = tokens
        except TypeError:  # its own message quotes every source
            raise InputError(f"CTranslate2's translate_batch does not take these options: {options}") from None
        except (RuntimeError, ValueError) as error:
            raise InputError(f"CTranslate2 cannot translate with these settings: {first_line(error)}") from None

        updates = []
        for number, (output, limit) in enumerate(zip(outputs, limits, strict=True)):
            tokens = output[:limit]  # it has one limit for all
            has_ended = not tokens or tokens[-1] in prompts[0].end_ids
            updates.append(Update(number, tokens, finish_reason="end_token" if has_ended else "length_limit"))
        return updates

    def _begin_without(
        self, banned: set[int], place: int, sources: list[list[int]], target_prefix: list[int], settings: dict[str, Any]
    ) -> list[list[int]]:
        """Outputs that have none of these tokens in that place, which follows the prefix.

        CTranslate2 bans a token everywhere or nowhere. So one step under the ban picks a token, which is then forced.
        """
        single_tokens = [self._named([token]) for token in banned if token < len(self._names)]
        one_step = settings | {
            "max_decoding_length": place + 1,
            "min_decoding_length": min(settings["min_decoding_length"], place + 1),
            "suppress_sequences": [*(settings["suppress_sequences"] or ()), *single_tokens],
        }
        starts = self._translate_batch(sources, [target_prefix] * len(sources), one_step)
        wholes = self._translate_batch(sources, [target_prefix + start[place:] for start in starts], settings)
        end_ids = settings["end_token"]
        return [start if start[-1] in end_ids else whole for start, whole in zip(starts, wholes, strict=True)]

    def _translate_batch(
        self, sources: list[list[int]], target_prefixes: list[list[int]], settings: dict[str, Any]
    ) -> list[list[int]]:
        """CTranslate2's method of that name, on token ids."""
        results = self.translator.translate_batch(
            list(map(self._named, sources)), list(map(self._named, target_prefixes)), **settings
        )
        return [[self._ids[name] for name in result.hypotheses[0]] for result in results]

    def _named(self, tokens: Iterable[int]) -> list[str]:
        return [self._names[token] for token in tokens]
