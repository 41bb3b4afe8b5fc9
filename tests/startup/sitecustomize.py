"""On the PYTHONPATH of the processes that tests start. It saves a quarter of the time of a short one.

Importing torch makes a million objects that live for good, and the garbage collector would walk them over and over.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
