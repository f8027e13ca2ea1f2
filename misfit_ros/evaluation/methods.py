"""Fusion methods that can be evaluated: the whole pipeline with a network, a baseline, or precomputed images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from misfit_ros.errors import RecordingError, SettingsError
from misfit_ros.evaluation.visibility import (
    compute_noise_speck_percent,
    compute_target_retention_percent,
    insert_hidden_people,
)
from misfit_ros.frames import Array, Camera, Pair, get_image_size
from misfit_ros.pipeline import Pipeline
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.preprocessing.preprocessor import PreprocessedPair
from misfit_ros.recordings.filename_matching import list_files, make_natural_sort_key
from misfit_ros.recordings.photos.image_file import IMAGE_SUFFIXES, ImageFile
from misfit_ros.settings import Settings
from misfit_ros.settings.thermal import ThermalSettings


@dataclass(frozen=True)
class MethodOutput:
    """A method's fused image for one pair, with the metrics that require running the method again."""

    image: Array
    """The fused image, RGB uint8 on the visible grid."""
    attention: tuple[Array, ...] = ()
    """The visible and thermal attention maps as uint8, or empty if the method has none."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of synthetic thermal targets and noise, by their report names; empty for precomputed images."""


class _PrealignedPipeline(Pipeline):
    """A pipeline that takes a pair's tone mapping and alignment as given, and runs every later stage.

    All methods, and all runs with synthetic targets, thus share one alignment, which is searched for only once.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(replace(settings, thermal=ThermalSettings(polarity="white_hot")))

    def fuse_prepared_pair(self, prepared: AlignedPair) -> MethodOutput:
        """Detect people in `prepared` and fuse it, as a still photo with no history."""
        self.reset()
        self._prepared = prepared
        result = self.process(prepared.visible, prepared.thermal_grey, prepared.stamp_ns, restart=True)
        return MethodOutput(result.fused, (result.attention_visible, result.attention_thermal))

    def preprocess_pair(self, pair: Pair) -> PreprocessedPair:
        frames = super().preprocess_pair(pair)
        thermal = replace(frames.thermal, image=self._prepared.thermal, grey=self._prepared.thermal_grey)
        return replace(frames, thermal=thermal)

    def align_pair(self, frames: PreprocessedPair) -> AlignedPair:
        return replace(self._prepared, restart=True, settings=frames.settings)


class NetworkMethod:
    """Runs the pipeline, with its detector, and with the model or weights file that `settings` selects."""

    def __init__(self, settings: Settings) -> None:
        self._pipeline = _PrealignedPipeline(settings)

    def compute_output(self, name: str, prepared: AlignedPair, seed: int) -> MethodOutput:
        return _run_with_synthetic_targets(self._pipeline.fuse_prepared_pair, prepared, seed)


@dataclass(frozen=True)
class BaselineMethod:
    """A per-pixel rule for comparison. `combine` takes the visible image and the aligned thermal one, both RGB."""

    combine: Callable[[Array, Array], Array]

    def compute_output(self, name: str, prepared: AlignedPair, seed: int) -> MethodOutput:
        return _run_with_synthetic_targets(self._fuse_pair, prepared, seed)

    def _fuse_pair(self, prepared: AlignedPair) -> MethodOutput:
        thermal = prepared.mesh.warp_image(prepared.thermal_grey, get_image_size(prepared.visible))
        return MethodOutput(self.combine(prepared.visible, cv2.cvtColor(thermal, cv2.COLOR_GRAY2RGB)))


def _take_brighter(visible: Array, thermal: Array) -> Array:
    """Give each pixel the maximum of the two cameras' brightness, and the visible camera's colour."""
    luma = cv2.cvtColor(cv2.cvtColor(visible, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.add(visible, cv2.subtract(thermal, luma))


BASELINES = {
    "visible": BaselineMethod(lambda visible, thermal: visible),
    "thermal": BaselineMethod(lambda visible, thermal: thermal),
    "blend": BaselineMethod(lambda visible, thermal: cv2.addWeighted(visible, 0.5, thermal, 0.5, 0)),
    "brighter": BaselineMethod(_take_brighter),
}


def _run_with_synthetic_targets(
    fuse_pair: Callable[[AlignedPair], MethodOutput], prepared: AlignedPair, seed: int
) -> MethodOutput:
    """Return the output of `fuse_pair` for `prepared`, with the metrics of further runs on altered thermal images."""

    def fuse(grey: Array) -> Array:
        return fuse_pair(replace(prepared, thermal_grey=grey)).image

    output = fuse_pair(prepared)
    metrics = {
        "targets_percent": compute_target_retention_percent(prepared, output.image, fuse, seed),
        "noise_speck_percent": compute_noise_speck_percent(prepared, output.image, fuse, seed),
    }
    if people := insert_hidden_people(prepared):
        augmented = fuse_pair(replace(prepared, thermal_grey=people.thermal_grey))
        retention_percents = people.compute_retention_percents(output.image, augmented.image)
        metrics["hidden_percent"], metrics["hidden_worst_percent"] = np.percentile(
            retention_percents, (50, 10)
        ).tolist()
        if augmented.attention:
            metrics["hidden_attended_percent"] = people.compute_attended_percent(augmented.attention[1])
    return replace(output, metrics=metrics)


class PrecomputedMethod:
    """Reads another method's fused images from the directory `path`.

    Each file is named like its visible image, or numbered from 0 for a bag or video.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files_by_name: dict[object, list[Path]] = {}
        for file in sorted(list_files(path)):
            if file.suffix.lower() in IMAGE_SUFFIXES:
                self._files_by_name.setdefault(make_natural_sort_key(file.stem), []).append(file)

    def compute_output(self, name: str, prepared: AlignedPair, seed: int) -> MethodOutput:
        files = self._files_by_name.get(make_natural_sort_key(name), [])
        if len(files) != 1:
            raise RecordingError(f"{self.path} must contain exactly one image named {name}, but contains {len(files)}")
        image = ImageFile(files[0], Camera.VISIBLE)()
        if get_image_size(image) != get_image_size(prepared.visible):
            sizes = ("{}x{}".format(*get_image_size(array)) for array in (image, prepared.visible))
            raise RecordingError("{} is {}, but its visible image is {}".format(files[0], *sizes))
        return MethodOutput(image)


FusionMethod = NetworkMethod | BaselineMethod | PrecomputedMethod


def create_methods(names: Sequence[str], settings: Settings) -> dict[str, FusionMethod]:
    """Create a fusion method for each of `names`, keyed by name. With no names, use the model in `settings`.

    A name is a shipped model, a key of BASELINES, a weights file or a directory of precomputed images.
    """
    if not names:
        return {settings.weights or settings.model: NetworkMethod(settings)}
    return {name: _create_method(name, settings) for name in names}


def _create_method(name: str, settings: Settings) -> FusionMethod:
    model_setting = settings.get_declarations()["model"]
    if name in model_setting.choices:
        return NetworkMethod(replace(settings, model=name, weights=""))
    if name in BASELINES:  # before directories, since a data set has visible/ and thermal/; ./NAME selects those
        return BASELINES[name]
    if Path(name).is_dir():
        return PrecomputedMethod(Path(name))
    if Path(name).is_file():
        return NetworkMethod(replace(settings, weights=name))
    raise SettingsError(
        f"--method {name!r} is not a directory, a weights file or {model_setting.accepted_values}, "
        f"or a baseline: {', '.join(BASELINES)}"
    )
