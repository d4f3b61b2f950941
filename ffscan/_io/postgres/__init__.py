"""The PostgreSQL adapter. Importing any of its modules needs psycopg."""
