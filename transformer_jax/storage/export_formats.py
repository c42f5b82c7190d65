"""Which formats a model can be exported to."""

from collections.abc import Callable

from transformer_jax.errors import InputError
from transformer_jax.storage.ctranslate2.limits import check_supported
from transformer_jax.storage.huggingface.exporting import check_exportable
from transformer_jax.storage.huggingface.peft import adapter_family
from transformer_jax.storage.native import Description
from transformer_jax.tokenizers.base import Tokenizer


def export_formats(description: Description, tokenizer: Tokenizer) -> list[str]:
    """The values of `export --format` that will take a run's model."""
    if description.module:
        return ["native"]
    config = description.model
    checks: dict[str, Callable[[], object]] = {"huggingface": lambda: check_exportable(config, tokenizer)}
    if lora := description.lora:
        checks["peft"] = lambda: adapter_family(config, tokenizer, lora.base)
    checks["ctranslate2"] = lambda: check_supported(config)
    return ["native", *(name for name, check in checks.items() if _passes(check))]


def _passes(check: Callable[[], object]) -> bool:
    try:
        check()
    except InputError:
        return False
    return True
