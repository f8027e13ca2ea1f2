"""Writers for output files."""
