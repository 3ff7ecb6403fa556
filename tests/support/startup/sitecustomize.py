"""Python imports this first in each process that the tests start."""

import gc

# At the default of 700, collecting takes a third of the time of importing torch and transformers.
gc.set_threshold(50_000)
