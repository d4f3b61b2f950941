"""Finding the indexes that leak, with no knowledge of any framework.

`sampling` draws members from each family of indexes, and `templates` finds the keys whose names
hold them. `evidence` decides which template to believe, and `proposals` spells the globs that take
just the indexes which it fits. `search` does all that for each database.
"""
