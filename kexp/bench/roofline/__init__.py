"""A device's ceilings, and the least time that they allow an op."""

from kexp.bench.roofline.measure import ceilings_of, roof_now
from kexp.bench.roofline.roof import beats_the_roof, roof_of

__all__ = ["beats_the_roof", "ceilings_of", "roof_now", "roof_of"]
