"""Looking at the same keys on two deployments, and saying how they differ."""

from ffscan._jobs.compare.values.looking import look
from ffscan._jobs.compare.values.observation import Fingerprint, Observation
from ffscan._jobs.compare.values.sides import Sides

__all__ = ["Fingerprint", "Observation", "Sides", "look"]
