"""Adapters: they connect, send, parse and translate errors, and decide nothing about scans."""
