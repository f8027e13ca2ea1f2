"""`python -m misfit_ros` is the `misfit` command."""

from misfit_ros.cli.main import main

main(prog_name="misfit")
