"""Suspension timeouts on PostgreSQL. Nothing here needs psycopg until it is given a database."""
