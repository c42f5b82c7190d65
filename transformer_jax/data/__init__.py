"""From corpus files to packed batches. Nothing here knows a model.

corpus.py opens a corpus in three steps: locations.py finds its files, guess/ decides their layout (layout.py), and
readers.py reads examples by that layout, one shard (shards.py) at a time.
"""
