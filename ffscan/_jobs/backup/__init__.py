"""Backups: their file, and putting back what one holds."""
