"""Tokenizers turn text into token ids and back.

base.py         the interface
trained.py      the SentencePiece tokenizer that a run trains on its corpus
vocabulary.py   what that one is asked to hold, and the size that suits a script
borrowed.py     another model's tokenizer, made ready for a new model
placeholders.py carrying placeholders, addresses and emoji through a translation
sampling.py     other ways to cut the same text into subwords
pretrained.py   what the two tokenizers of Hugging Face models share: tokenizer_json.py and marian.py
sentencepiece_files.py  the pretrained ones that are a SentencePiece model alone
languages.py    the tokens that name a language to a multilingual translator
direction.py    the two languages of a translation, and their place around a pair
pipelines.py    reading and amending the content of a tokenizer.json
markers.py      encoding with chosen markers, such as <|im_end|>, read as tokens
chat/           from a conversation to token ids
loading.py      which of these a folder holds
conventions.py  how text is handled beyond the vocabulary, such as cleaning
unknown.py      counting the characters that a pretrained tokenizer lacks
"""
