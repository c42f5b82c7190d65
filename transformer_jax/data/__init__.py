"""From corpus files to packed batches."""
