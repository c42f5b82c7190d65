"""The one place that guesses how a corpus is laid out. `data.columns` and `data.header` overrule it.

The questions are asked in this order, and whatever fits a rule only in part is refused:

corpus.py   What is the layout of all the files? It asks the next two of each, and checks it against the first.
forms.py    Is a file a table or running text?
table.py    What is one table's layout? It asks the next three in turn.
dialect.py  How does a line divide into cells?
header.py   Where do the rows start, and is the first a header?
columns.py  Which columns make an example?
labels.py   For a classifier, in its place: which column has the labels, and which the texts?

cells.py says what a cell or a column looks like: a sentence, an id, a label. docs/data.md has the rules for users.
"""
