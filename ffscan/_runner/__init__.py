"""The runner and the generic scanners. Nothing here knows any particular application."""
