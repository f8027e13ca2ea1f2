"""Preprocessing followed by alignment, for the pipeline and for callers that need no network."""

from concurrent.futures import Executor
from dataclasses import replace

from misfit_ros.alignment import Aligner
from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Camera, CameraState, Capture, Frame, Pair, get_image_size
from misfit_ros.imaging.encodings import validate_image
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.preprocessing.preprocessor import PolarityClassifier, PreprocessedPair, Preprocessor
from misfit_ros.settings import Settings


class Preparer:
    """Runs the preprocessing and alignment stages on a stream of pairs."""

    def __init__(
        self, settings: Settings, worker: Executor | None = None, is_black_hot: PolarityClassifier | None = None
    ) -> None:
        """If `worker` is given, alignment searches run on it instead of blocking the caller."""
        self.settings = settings
        self.preprocessor = Preprocessor(is_black_hot)
        self.aligner = Aligner(settings.alignment, worker)

    def prepare(
        self, visible: Array | None, thermal: Array | None, stamp_ns: int, *, skew_ns: int = 0, restart: bool = False
    ) -> AlignedPair:
        """Preprocess and align two arrays. The parameters are those of `Pipeline.process`."""
        return self.prepare_pair(create_pair(visible, thermal, stamp_ns, skew_ns, restart))

    def prepare_pair(self, pair: Pair) -> AlignedPair:
        return self.align_pair(self.preprocessor.process_pair(pair, self.settings))

    def align_pair(self, frames: PreprocessedPair) -> AlignedPair:
        """Update the warp from `frames` if both cameras are live; otherwise hold the last warp."""
        pair, visible, thermal = frames.pair, frames.visible, frames.thermal
        if frames.restart:
            self.aligner.restart()
        if frames.are_both_live:
            focal_lengths = (frame.capture.focal_length for frame in (pair.visible, pair.thermal) if frame)
            self.aligner.set_focal_lengths(*focal_lengths)
            alignment = self.aligner.update(
                visible, thermal.grey, pair.stamp_ns, skew_ns=pair.skew_ns, motion=frames.visible_motion
            )
        else:
            alignment = self.aligner.get_held_alignment(
                get_image_size(visible),
                get_image_size(thermal.grey),
                thermal_only=frames.visible_state is not CameraState.LIVE,
                stamp_ns=pair.stamp_ns,
            )
        return AlignedPair(
            stamp_ns=pair.stamp_ns,
            restart=frames.restart,
            pictured=frames.has_output_image,
            visible=visible,
            thermal=thermal.image,
            thermal_grey=thermal.grey,
            visible_state=frames.visible_state,
            thermal_state=thermal.state,
            polarity_inverted=thermal.polarity_inverted,
            alignment=alignment,
            settings=frames.settings,
        )

    def reset(self) -> None:
        """Discard all state from earlier pairs, except a calibration loaded from a file."""
        self.preprocessor.reset()
        self.aligner.reset()


def create_pair(
    visible: Array | None,
    thermal: Array | None,
    stamp_ns: int,
    skew_ns: int,
    is_still_photo: bool,
    capture: Capture | None = None,
) -> Pair:
    """Validate two arrays and wrap them in a Pair. `capture` describes the visible camera."""
    if visible is None and thermal is None:
        raise ImageError("there is nothing to fuse: visible and thermal are both None")
    captures = (capture, replace(capture, attitude_borrowed=True, focal_length=None)) if capture else (Capture(),) * 2
    visible_frame, thermal_frame = (
        None if image is None else Frame(camera, stamp_ns, stamp_ns, validate_image(image, camera).view, capture=pose)
        for camera, image, pose in zip(Camera, (visible, thermal), captures, strict=True)
    )
    return Pair(visible_frame, thermal_frame, stamp_ns, skew_ns, is_still_photo=is_still_photo)
