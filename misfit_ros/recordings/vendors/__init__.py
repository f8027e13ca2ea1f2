"""Parsers for vendor-specific filenames, photo metadata and flight logs, with one module for each vendor."""
