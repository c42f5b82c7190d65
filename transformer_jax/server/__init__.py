"""A model behind OpenAI's and LibreTranslate's HTTP routes. It needs the `serve` extra.

listening.py    the socket, and uvicorn on it until a signal comes
app.py          the routes that each kind of model has
endpoint.py     what every route does: access, the body, errors, events and closed connections
access.py       who may ask: the Host check and the API key
errors.py       refusals, in the form that each API has for them
fields.py       the fields of each route's body, and which are refused
dispatcher.py   the queue, and the engine on a thread of its own
metrics.py      what Prometheus reads
service.py      what the next routes have in common
completions.py  /v1/completions and /v1/chat/completions
choices.py      their texts, as the tokens come
log_probs.py    their tokens' log-probabilities
embeddings.py   /v1/embeddings
translation.py  /translate and /languages
"""
