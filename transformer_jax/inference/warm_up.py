"""Compiling, ahead of any call, all that a model of a fixed `Capacity` runs."""

from transformer_jax.errors import InputError
from transformer_jax.inference import encoder, generate, whole_texts
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.search import Search
from transformer_jax.models import ModelConfig, is_builtin
from transformer_jax.tasks import LanguageModel, Prompt, Task, Translation
from transformer_jax.tasks.texts import line_number


def warm_up(model: DeviceModel, config: ModelConfig, task: Task, search: Search, capacity: Capacity) -> None:
    """`search` is how a translator will decode."""
    if isinstance(task, Translation):
        _require(model.runner(task.start_token, capacity.context).can_shrink)
        search.fixed_engine(model, *sample_prompt(task), capacity).warm_up()
    elif isinstance(task, LanguageModel):
        _require(is_builtin(model.module))
        generate.fixed_engine(model, task.tokenizer, capacity).warm_up()
    else:
        if hasattr(model.module, "hidden"):
            encoder.warm_up(model, "hidden", capacity)
        if config.head == "classifier":
            for second_type in {0, whole_texts.second_text_type(config, task.tokenizer)}:
                encoder.warm_up(model, "__call__", capacity, second_type)


def sample_prompt(task: Translation) -> tuple[Translation, Prompt]:
    """The task in any of its directions, which all share their programs, and a source in that direction."""
    if languages := task.tokenizer.languages:
        code = next(iter(languages.ids))
        task = task.in_direction(code if languages.source_place else "", code)
    [prompt] = task.prompts([""], line_number)
    return task, prompt


def _require(has_our_cache: bool) -> None:
    if not has_our_cache:
        raise InputError("warming up needs our models' KV cache, which can change its size, and this module lacks it")
