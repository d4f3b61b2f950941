"""The command line: arguments, signals and output. It decides nothing about scanning."""
