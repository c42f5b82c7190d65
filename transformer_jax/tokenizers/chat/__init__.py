"""From a conversation to token ids, by the model's own chat template.

messages.py  what a conversation is, and checking one
template.py  running a template in Jinja's sandbox
format.py    the ids of a conversation, in which no message can forge a turn, and where the assistant's turns are
"""

from transformer_jax.tokenizers.chat.format import ChatFormat, Conversation, chat_format
from transformer_jax.tokenizers.chat.messages import Message, checked_messages

__all__ = ["ChatFormat", "Conversation", "Message", "chat_format", "checked_messages"]
