"""Training. Read in this order: driver.py (a whole run), loop.py (its steps) and step.py (one update)."""
