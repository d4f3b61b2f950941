"""Sorting keys into families such as `user:*:cart`, in a table of bounded size.

`shapes` hides what is an id by its look alone. `tree`, `crowds` and `strays` hide the words that
the data shows to vary. `globs` spells the flags that select each family, and `table` keeps the
totals.
"""

from ffscan._jobs.stats.families.table import Families, FamilyRow, Totals

__all__ = ["Families", "FamilyRow", "Totals"]
