"""An encoder's route: OpenAI's /v1/embeddings."""

import asyncio
import base64
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from transformer_jax.engine import FinishReason
from transformer_jax.errors import InputError
from transformer_jax.inference import encoder
from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.model import Model
from transformer_jax.inference.whole_texts import Embedding
from transformer_jax.server import fields
from transformer_jax.server.dispatcher import Call
from transformer_jax.server.endpoint import Handler, Json
from transformer_jax.server.errors import ApiError
from transformer_jax.server.service import Service
from transformer_jax.tasks.encoder_inputs import EncoderInput, encoder_inputs

TEXTS_PER_ROW = 8  # an encoder's texts are packed, so it takes more at once than a decoder does


class Embedded(NamedTuple):
    """The one update of a text."""

    request_id: int
    vector: Float[np.ndarray, " dimensions"] | None
    finish_reason: FinishReason = "end_token"
    tokens: Sequence[int] = ()  # it generates none


class EmbeddingEngine:
    """An engine whose step embeds all the texts that it has been given, packed together."""

    def __init__(self, model: DeviceModel, embedding: Embedding, capacity: Capacity) -> None:
        self._model = model
        self._embedding = embedding
        self._capacity = capacity
        self._ids = itertools.count()
        self._texts: dict[int, EncoderInput] = {}

    @property
    def is_idle(self) -> bool:
        return not self._texts

    def submit(self, request: EncoderInput) -> int:
        request_id = next(self._ids)
        self._texts[request_id] = request
        return request_id

    def cancel(self, request_id: int) -> None:
        self._texts.pop(request_id, None)

    def step(self, max_steps: int | None = None) -> list[Embedded]:
        texts, self._texts = self._texts, {}
        return self._embedded(texts)

    def _embedded(self, texts: dict[int, EncoderInput]) -> list[Embedded]:
        capacity = self._capacity
        states = encoder.run(self._model, "hidden", list(texts.values()), capacity.max_length, capacity=capacity)
        try:
            return list(map(Embedded, texts, self._embedding.vectors(states, len(texts))))
        except InputError:  # a NaN, which spreads to the other texts in its row
            if len(texts) == 1:
                return [Embedded(request_id, None, "numerical_failure") for request_id in texts]
            return [update for request_id, text in texts.items() for update in self._embedded({request_id: text})]


class Embeddings(Service):
    """Embeds texts as `Model.embed` does, but refuses one that is too long, as OpenAI does."""

    def __init__(self, model: Model, name: str, capacity: Capacity) -> None:
        super().__init__(model, name, capacity)
        self._embedding = Embedding(model.config, model.tokenizer)

    @property
    def routes(self) -> dict[str, Handler]:
        return {"/v1/embeddings": self.embed}

    @property
    def rows(self) -> int:
        return self.capacity.rows * TEXTS_PER_ROW

    def new_engine(self) -> EmbeddingEngine:
        with self.model.computing() as on_device:
            return EmbeddingEngine(on_device, self._embedding, self.capacity)

    async def embed(self, body: Json, call: Call) -> Json:
        asked = fields.Embeddings.of(body)
        self.check_name(asked.model)
        if asked.dimensions not in (None, self._embedding.dimensions):
            message = f"this model's vectors have {self._embedding.dimensions} dimensions, and no other number"
            raise ApiError(400, message, "dimensions")
        call.reserve(len(asked.input))
        inputs = await asyncio.to_thread(self._framed, asked.input)
        results = await call.results(inputs)

        def written(vector: np.ndarray) -> str | list[float]:
            if asked.encoding_format == "base64":
                return base64.b64encode(vector.astype("<f4").tobytes()).decode()
            return vector.tolist()

        data = [
            {"object": "embedding", "index": index, "embedding": written(result.vector)}
            for index, result in enumerate(results)
        ]
        tokens = sum(len(framed.tokens) for framed in inputs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.name, "usage": usage}

    def _framed(self, texts: Sequence[str]) -> list[EncoderInput]:
        limit = min(self._embedding.max_length, self.capacity.context)
        inputs = encoder_inputs(self.model.tokenizer, self._embedding.examples(texts), limit)
        for number, framed in enumerate(inputs, 1):
            if framed.is_cut:
                message = f"input {number} has more than the model's {limit:,} tokens; split it"
                raise ApiError(400, message, "input", "context_length_exceeded")
        return inputs
