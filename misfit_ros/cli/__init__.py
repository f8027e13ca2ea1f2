"""The `misfit` command-line interface, which is the only layer that prints or exits."""
