"""A loaded model at work on text."""
