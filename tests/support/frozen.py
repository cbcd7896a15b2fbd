"""Importing this puts all that is loaded out of the collector's reach. A collection then takes no time."""

import gc

gc.freeze()
