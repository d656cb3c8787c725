"""Python imports this at start-up, in each process that has `Card.environment()`."""

import gc

gc.disable()  # as torch is imported, the collector would take a third of the time
from tests.card.install import install  # noqa: E402

install()
gc.freeze()
gc.enable()
