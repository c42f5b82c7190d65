"""The one kind of error that is the user's to fix."""


class InputError(ValueError):
    """A bad file, setting or argument. The commands print the message alone, with no traceback."""
