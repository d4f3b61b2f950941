"""Results as tables, JSON and HTML. Nothing here talks to a server."""
