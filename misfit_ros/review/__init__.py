"""Post-flight review: an annotated video, an offline HTML page of the hot spots, and CSV and GeoJSON exports."""

from misfit_ros.review.writer import OUTPUT_FILE_NAMES, write_review

__all__ = ["OUTPUT_FILE_NAMES", "write_review"]
