"""Readers for labelled person-detection data: Pascal VOC and YOLO labels, and marks saved from the review page."""
