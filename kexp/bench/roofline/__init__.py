"""The roofline model: a device's peak rates (ceilings), and the minimum time that they allow an op."""

from kexp.bench.roofline.measure import ceilings_now, ceilings_of
from kexp.bench.roofline.roof import beats_the_roof, roof_of

__all__ = ["beats_the_roof", "ceilings_now", "ceilings_of", "roof_of"]
