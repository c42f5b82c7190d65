"""Export to CTranslate2, through its own specs and without torch.

limits.py     the settings that it cannot compute
spec.py       our layers and weights as its `TransformerSpec`. Only this file needs the library
cleaning.py   a SentencePiece model that cleans sources by itself
exporting.py  the folder
"""
