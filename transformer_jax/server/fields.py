"""The fields of each route's body. One that could change the answer either works or is refused."""

import reprlib
import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from transformer_jax.decoding.sampling import SMALLEST_TOP_P, Sampling
from transformer_jax.engine.fixed import MOST_TOP_TOKENS
from transformer_jax.server.errors import ApiError

MOST_CHOICES = 128
MOST_STOP_STRINGS = 16
LONGEST_STOP_STRING = 256
MOST_COMPLETION_LOG_PROBS = 5

StopString = Annotated[str, Field(max_length=LONGEST_STOP_STRING)]


class Fields(pydantic.BaseModel, strict=True, extra="forbid"):
    """A body. A field that is null counts as left out."""

    ignored: ClassVar[set[str]] = set()  # fields that change no answer
    lacking: ClassVar[dict[str, list[Any]]] = {}  # fields that we lack, each with its values that ask for nothing

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        given = {name: value for name, value in body.items() if value is not None and name not in cls.ignored}
        for name, harmless in cls.lacking.items():
            if name in given and given.pop(name) not in harmless:
                message = f"this server does not support {name}={reprlib.repr(body[name])}: leave it out"
                raise ApiError(400, message, name, "unsupported_parameter")
        if unknown := [name for name in given if name not in cls.model_fields]:
            message = f"this server does not know the field {reprlib.repr(unknown[0])}: leave it out"
            raise ApiError(400, message, unknown[0], "unknown_parameter")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise ApiError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}", str(first["loc"][0])) from None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _listed_prompts(value: Any) -> Any:
    is_one_prompt = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_one_prompt else _listed(value)


Texts = Annotated[list[str], Field(min_length=1, fail_fast=True), pydantic.BeforeValidator(_listed)]


class ForModel(Fields):
    """A body of one of OpenAI's routes."""

    model: str | None = None


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Generation(ForModel):
    """What completions and chats have in common. `top_k` is not OpenAI's, but most servers of open models take it."""

    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    stop: Annotated[list[StopString], Field(max_length=MOST_STOP_STRINGS), pydantic.BeforeValidator(_listed)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None

    @pydantic.field_validator("seed")
    @classmethod
    def _lowest_32_bits(cls, seed: int) -> int:
        return seed % 2**32

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, SMALLEST_TOP_P if self.top_p == 0 else self.top_p)

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


_NO_PENALTIES: dict[str, list[Any]] = {"frequency_penalty": [0], "presence_penalty": [0], "logit_bias": [{}]}


class Completion(Generation):
    ignored = {"user"}
    lacking = _NO_PENALTIES | {"best_of": [1], "suffix": [""]}

    prompt: Annotated[list[Any], Field(min_length=1), pydantic.BeforeValidator(_listed_prompts)] = [""]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_COMPLETION_LOG_PROBS)


class Chat(Generation):
    ignored = {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
    lacking = _NO_PENALTIES | {
        "audio": [],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "moderation": [],
        "reasoning_effort": [],
        "response_format": [{"type": "text"}],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "verbosity": [],
        "web_search_options": [],
    }

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)  # its newer name
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MOST_TOP_TOKENS)


class Embeddings(ForModel):
    ignored = {"user"}

    input: Texts  # and not token ids, which clients make with OpenAI's tokenizer
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Translate(Fields):
    lacking = {"format": ["text", ""], "alternatives": [0, "0"]}

    q: Texts
    source: str = Field(min_length=1)
    target: str = Field(min_length=1)
