"""On the PYTHONPATH of the processes that tests start, so that they start sooner.

Importing torch makes many objects that live for good, and the garbage collector would walk them over and over.
"""

import gc

gc.set_threshold(200_000)
