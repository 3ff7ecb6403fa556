"""A full collection walks the libraries' half a million objects, and mm asks for several a job."""

import gc


def settle():
    """Free the garbage, and leave what is alive now out of later collections."""
    gc.collect()
    gc.freeze()
