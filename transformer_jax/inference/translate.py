"""From lines of text to their translations."""

import itertools
import logging
from collections.abc import Sequence

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.decoding.beam import BeamSearch
from transformer_jax.engine import Request, Update
from transformer_jax.engine.strategies import BeamStrategy
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.outputs import Output, worst_reason
from transformer_jax.tasks import Prompt, Task
from transformer_jax.tasks.sentences import join_sentences
from transformer_jax.tasks.sources import SourceReader
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)


def translate(
    model: DeviceModel,
    task: Task,
    decode: DecodeConfig,
    lines: Sequence[str],
    reader: SourceReader,
    where: Where,
    warn: bool,
) -> list[Output]:
    """One line out for each line in. A blank one stays blank."""
    for index, line in enumerate(lines):
        reader.check(line, where(index))
    sources_by_line = [reader.read(line) for line in lines]
    places = [(line, number) for line, sources in enumerate(sources_by_line) for number in range(len(sources))]

    def where_source(index: int) -> str:
        line, number = places[index]
        return f"{where(line)}, sentence {number + 1}" if len(sources_by_line[line]) > 1 else where(line)

    prompts = task.prompts(list(itertools.chain.from_iterable(sources_by_line)), where_source)
    updates = search(model, task.tokenizer, decode, prompts)
    if warn:
        _warn_of_length_limits(updates, where_source)

    texts = task.output_texts(prompts, [update.tokens for update in updates])
    sentences = (
        Output(" ".join(text.splitlines()).strip(), update.finish_reason)
        for text, update in zip(texts, updates, strict=True)
    )
    return [_joined(list(itertools.islice(sentences, len(sources)))) for sources in sources_by_line]


def search(model: DeviceModel, tokenizer: Tokenizer, decode: DecodeConfig, prompts: Sequence[Prompt]) -> list[Update]:
    """The best hypothesis for each source, in order."""
    if not prompts:
        return []
    beam_search = BeamSearch(
        end_id=tokenizer.end_id,
        beams=decode.beams,
        alpha=decode.alpha,
        lookahead=decode.lookahead,
        banned_ids=tokenizer.banned_ids,
        vocab_size=tokenizer.vocab_size,
        other_end_ids=frozenset(prompts[0].end_ids) - {tokenizer.end_id},
        forced_first_id=prompts[0].forced_token,
    )
    requests = [Request(prompt.tokens, max_tokens=len(prompt.tokens) + decode.extra_length) for prompt in prompts]
    length = max(request.max_tokens for request in requests)
    engine = model.new_engine(BeamStrategy(beam_search), prompts[0].start_token, length)
    for request in requests:
        engine.submit(request)
    return sorted(engine.run(), key=lambda update: update.request_id)


def warn_unknown(task: Task, lines: Sequence[str], reader: SourceReader, where: Where) -> None:
    """Logs one warning if the tokenizer lacks some characters of the lines, or of the prefix that they get."""
    task.warn_unknown(list(map(reader.prefixes.before, lines)), where)


def _warn_of_length_limits(updates: Sequence[Update], where: Where) -> None:
    cut = [index for index, update in enumerate(updates) if update.finish_reason == "length_limit"]
    if cut:
        more = f" (and {len(cut) - 1} more)" if len(cut) > 1 else ""
        log.warning(f"{where(cut[0])}{more}: the translation had not ended at its length limit, and stops there")


def _joined(sentences: Sequence[Output]) -> Output:
    text = join_sentences(sentence.text for sentence in sentences)
    return Output(text, worst_reason(sentence.finish_reason for sentence in sentences))
