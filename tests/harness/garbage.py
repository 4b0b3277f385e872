import gc


def collect():
    """A dropped optimizer takes two passes: its finalizer holds its core until the first has ended."""
    for _ in range(4):
        if not gc.collect():
            return
