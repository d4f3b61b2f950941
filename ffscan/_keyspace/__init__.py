"""Selecting keys by what the servers can vouch for, and the walk that all jobs share."""
