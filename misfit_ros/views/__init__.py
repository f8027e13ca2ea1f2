"""Rendering for display: the operator view, its size-limited JPEG, and the input and output panel.

All rendered images are RGB uint8.
"""

from misfit_ros.views.operator_view import list_warnings, radio_jpeg, render
from misfit_ros.views.palettes import render_attention_map
from misfit_ros.views.panels import render_panel

__all__ = ["list_warnings", "radio_jpeg", "render", "render_attention_map", "render_panel"]
