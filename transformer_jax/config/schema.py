"""Every setting, with its type and default. The defaults are the paper's base recipe."""

import dataclasses
import io
import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from transformer_jax.config import corpus_lists
from transformer_jax.config.corpus_lists import CorpusEntry, CorpusList
from transformer_jax.field_types import Count, Length, Natural, NonNegative, Positive, Rate, Seed, Settings, Share
from transformer_jax.layers.layer_config import TRAINING_FIELDS
from transformer_jax.models import ModelConfig


def _not_zero(size: int) -> int:
    if size == 0:
        raise ValueError("an axis cannot be empty")
    return size


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError as error:
        raise ValueError(error) from None
    return name


def _as_symbols(given: Any) -> Any:
    """The command line gives one text: a JSON list, or symbols with commas between them."""
    if isinstance(given, str):
        is_json = given.startswith('["') and given.endswith('"]')
        given = json.loads(given) if is_json else [symbol.strip() for symbol in given.split(",") if symbol]
    return tuple(given) if isinstance(given, list) else given


def _step_range(text: str) -> range:
    """The steps of "10-15", which include both ends, or of "10". An empty text has none."""
    if not text:
        return range(0)
    first, dash, last = text.partition("-")
    steps = range(int(first), int(last if dash else first) + 1)
    if not steps or steps.start < 1:
        raise ValueError("there is no such step")
    return steps


def _checked_step_range(text: str) -> str:
    _step_range(text)
    return text


StepRange = Annotated[str, Field(description="a range of steps, such as 10-15"), AfterValidator(_checked_step_range)]
Axis = Annotated[
    int, Field(ge=-1, description="a whole number from 1, or -1 for the remaining devices"), AfterValidator(_not_zero)
]
Encoding = Annotated[
    str,
    Field(description="one of Python's text encodings, such as utf-8, utf-16 or shift_jis"),
    AfterValidator(_text_encoding),
]
Symbols = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[^\s\x00\u2581]+$")], ...],
    BeforeValidator(_as_symbols),
    Field(description="a list of symbols without spaces, such as <formal>,<informal>"),
]
Alpha = Annotated[float, Field(ge=0, le=10, description="a number from 0 to 10")]  # the penalty must fit a float32
LengthPenalty = Annotated[float, Field(ge=-10, le=10, description="a number from -10 to 10")]
EarlyStopping = Annotated[bool | Literal["never"], Field(description="true, false or never")]
Tokens = Annotated[int, Field(ge=0, le=10**6, description="a whole number from 0 to 1,000,000")]  # added to lengths
Beams = Annotated[int, Field(ge=1, le=64, description="a whole number from 1 to 64")]
Segmentations = Annotated[int, Field(ge=1, le=64, description="a whole number from 1 to 64")]
HeldOut = Annotated[float, Field(gt=0, lt=1, description="a share above 0 and below 1")]


@dataclasses.dataclass(frozen=True)
class DataConfig(Settings):
    """The corpora, and how they are read."""

    train: str | CorpusList = ""  # a corpus, or a mixture of several
    val: str | HeldOut | CorpusList = ""  # a corpus, several, or the share of `train` that is held out
    prefix: str = ""  # goes before every source of a translator, unless its corpus has a prefix of its own
    columns: str = ""
    label: str = ""  # the column of labels, which makes an encoder a classifier
    header: bool | None = None  # whether a table's first row names its columns; none: decided from the table
    encoding: Encoding = "utf-8"
    max_length: Length | None = None  # a lower limit than the model's, for training pairs and rows of running text
    tokenizer: str = ""  # a MODEL or a SentencePiece file whose tokenizer is taken; empty: one is trained
    symbols: Symbols | None = None  # texts that are reserved as single tokens
    segmentations: Segmentations = 1  # above 1, so many sampled ways to cut the text into subwords take turns
    cache: str = ""  # a folder or bucket in which runs share their prepared corpora; empty: the run keeps its own
    source_language: str = ""  # this and the next: a multilingual translator's codes; empty: its own
    target_language: str = ""

    def __post_init__(self) -> None:
        for setting in ("train", "val"):
            if corpus_lists.is_list(value := getattr(self, setting)):
                object.__setattr__(self, setting, corpus_lists.read_list(setting, value))
        super().__post_init__()

    @property
    def train_entries(self) -> tuple[CorpusEntry, ...]:
        """`train` as a list, with `prefix` in each entry that has none of its own."""
        return corpus_lists.as_entries(self.train, self.prefix)

    @property
    def val_entries(self) -> tuple[CorpusEntry, ...]:
        """`val` likewise. A held-out share has no entries."""
        return corpus_lists.as_entries(self.val, self.prefix)

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags in the training corpora's prefixes, such as `<2de>`."""
        tags = (tag for entry in self.train_entries for tag in corpus_lists.tags_in(entry.prefix or ""))
        return tuple(dict.fromkeys(tags))


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Settings):
    """The optimizer and its learning-rate schedule."""

    name: Literal["adam", "adamw", "muon"] = "adam"
    schedule: Literal["paper", "trapezoid", "linear", "cosine", "constant"] = "paper"
    learning_rate: Positive | None = None  # the peak; default: the paper's (width * warm-up steps) ** -0.5
    embedding_rate: Positive = 1.0  # a factor on the token tables' updates, but not on their weight decay
    warmup: NonNegative = 4000  # steps, or below 1 a share of all steps
    beta1: Rate = 0.9
    beta2: Rate = 0.98
    epsilon: Positive = 1e-9
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None  # on the gradient's global norm

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == "adam" and self.weight_decay:
            raise ValueError("weight_decay needs optimizer.name=adamw or muon")


@dataclasses.dataclass(frozen=True)
class TrainConfig(Settings):
    """The length of training, its batches and loss, validation and checkpoints."""

    steps: Count | None = None  # overrides epochs
    epochs: Positive = 1
    min_steps: Natural = 0  # where `epochs` give fewer, as they do on a small corpus
    batch_tokens: Count = 25_000  # target positions per update over all devices, padding included
    accumulate: Count = 1  # microbatches that an update is split into
    seed: Seed = 0
    embedding_init: Literal["random", "corpus"] = "random"  # corpus: a translator's, from which tokens occur together
    init_from: str = ""
    branch_from: str = ""  # RUN@STEP: go on from that checkpoint, with its settings, optimizer and place in the data
    lora_rank: Count | None = None  # freezes the model of `init_from`, and trains updates of this rank to its matrices
    lora_alpha: Positive | None = None  # an update counts alpha / rank times; default: twice the rank
    lora_targets: str = ""  # parts of those matrices' paths, such as "query,value"; default: all those of the layers
    label_smoothing: Rate = 0.1
    rdrop: NonNegative = 0.0
    mask_rate: Share = 0.15
    log_every: Count = 100
    eval_every: Count = 2000
    bleu_sentences: Natural = 3000  # at most this many validation sentences are translated
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab", "auto"] = "auto"
    patience: Count | None = None  # stop after this many validations in a row that are no better than the best
    checkpoint_every: Count = 1000
    keep_checkpoints: Count = 3
    average: Count = 1  # the finished model is the mean of this many checkpoints
    profile: StepRange = ""  # the steps to trace with JAX's profiler

    @property
    def profiled_steps(self) -> range:
        return _step_range(self.profile)


@dataclasses.dataclass(frozen=True)
class DecodeConfig(Settings):
    """A translator's beam search. These settings are stored with the model."""

    beams: Beams = 4
    alpha: Alpha = 0.6
    extra_length: Tokens = 50  # an output may be this many tokens longer than its input
    lookahead: Tokens | None = None  # stop once no beam can win within this many more tokens; none: within any
    split_sentences: bool | None = None  # translate a line sentence by sentence; none: decided from the training data
    max_tokens: Count | None = None  # the most that an output may have, with its end token, whatever its input's length
    min_tokens: Count = 1  # the fewest that come before the end token
    no_repeat_ngram_size: Natural = 0  # no run of this many tokens comes twice in an output; 0 allows any
    repetition_penalty: Positive = 1.0  # above 1, a token that is in the output already becomes less likely
    length_penalty: LengthPenalty | None = None  # search as transformers does, in place of `alpha` and `lookahead`
    early_stopping: EarlyStopping = False  # transformers' setting of that name, for a search with `length_penalty`


@dataclasses.dataclass(frozen=True)
class MeshConfig(Settings):
    """The number of devices along each axis of the mesh."""

    data: Axis = -1
    fsdp: Axis = 1
    tensor: Axis = 1
    context: Axis = 1
    expert: Axis = 1


@dataclasses.dataclass(frozen=True)
class KernelsConfig(Settings):
    """How an accelerator's kernels are chosen."""

    tune: bool = True  # on an accelerator, check and time the candidates; false takes each best guess untried
    repeatable: bool = False  # leave out the kernels whose results may differ from run to run


@dataclasses.dataclass(frozen=True)
class Config:
    """All the settings of a run, checked and frozen. `load_config` makes one; docs/configuration.md lists them."""

    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    mesh: MeshConfig = MeshConfig()
    kernels: KernelsConfig = KernelsConfig()

    @property
    def max_length(self) -> int:
        """The longest sequence in training."""
        return min(self.data.max_length or self.model.max_length, self.model.max_length)


# A setting's full name, or key, is its section and its field, as in "train.steps".
SECTIONS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)}
_FIELDS = {f"{name}.{field.name}": field for name, cls in SECTIONS.items() for field in dataclasses.fields(cls)}
SETTING_TYPES: dict[str, Any] = {key: field.type for key, field in _FIELDS.items()}
DEFAULTS: dict[str, Any] = {key: field.default for key, field in _FIELDS.items()}


def section_keys(name: str) -> tuple[str, ...]:
    """Returns the full names of the settings in one section, such as "train"."""
    return tuple(key for key in SETTING_TYPES if key.startswith(f"{name}."))


# What a model's weights are bound to, so that fine-tuning cannot change it.
SHAPE = tuple(key for key in section_keys("model") if key.removeprefix("model.") not in TRAINING_FIELDS)

# Far beyond any real job. Past these, a slip of the finger would hang it before anything could refuse it.
LIMITS = {
    **dict.fromkeys(("model.encoder_layers", "model.decoder_layers", "model.heads", "model.head_dim"), 2**12),
    **dict.fromkeys(("model.width", "model.ff_width", "model.token_types", "model.relative_max_distance"), 2**20),
    **dict.fromkeys(("model.vocab_size", "model.max_length"), 2**24),
    "model.experts": 2**12,
    "train.batch_tokens": 2**27,
    "train.lora_rank": 2**12,
}


def inference_dtype(dtype: str) -> str:
    """A config's `model.dtype` outside training, where `fastest` gives way to the default of `load`."""
    return "auto" if dtype == "fastest" else dtype
