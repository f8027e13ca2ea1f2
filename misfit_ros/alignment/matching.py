"""Patch-wise correlation of two edge fields, and maximum a posteriori (MAP) fitting of a warp to the scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from misfit_ros.alignment.edges import EdgePyramid, SamplingGrid
from misfit_ros.alignment.geometry import DISPLACEMENT_NODES, Warp, build_similarity, invert_matrix
from misfit_ros.alignment.kernels import PATCH_SIZE_PX, compute_score_derivatives, correlate_patches
from misfit_ros.frames import Array, Size

MATCH_LOG_LIKELIHOOD = 100
"""The log-likelihood of a perfectly correlated patch, which weights the scores against the priors below."""
PRIOR_SIGMAS = np.array([0.1, 0.1, 0.05, 0.05, 0.004, 0.004, 0.004, 0.004])
"""Prior standard deviations of translation (2), scale, roll, stretch, shear and perspective (2).

Lengths are in units of half the overlap's span.
"""
REFERENCE_PRIOR_SIGMAS = np.array([0.1, 0.1, 0.01, 0.01, 0.01, 0.01, 0.005, 0.005])
"""Replaces PRIOR_SIGMAS when the prior is centred on a reference warp."""
RBF_PRIOR_SIGMA = 0.006
"""Prior standard deviation of each radial basis function's (RBF) weight, in units of half the overlap's span."""
RBF_SPACING = 1 / 3
"""Distance between the centres of the Gaussian RBFs, in units of half the overlap's span."""


def build_overlap_grid(warp: Warp, span_px: int) -> SamplingGrid:
    """Build a grid of whole patches over the cameras' overlap, with about `span_px` squared pixels."""
    overlap = warp.overlap
    return SamplingGrid.from_box(overlap, overlap.span / span_px, PATCH_SIZE_PX)


@dataclass(frozen=True, eq=False)
class PatchCorrelation:
    """The normalised cross-correlation of each patch of `grid` at each small shift from `warp`.

    A fit maximises the sum of all patches' scores, smoothed by each of `sigmas_px` in turn (graduated optimisation). No
    patch commits to its own best shift, so an edge constrains only its normal direction and an unmatched patch has no
    influence.
    """

    warp: Warp
    grid: SamplingGrid
    scores: Array

    @classmethod
    def from_edge_fields(
        cls, warp: Warp, grid: SamplingGrid, visible: Array, thermal: Array, radius_px: int
    ) -> "PatchCorrelation":
        """Correlate two edge fields that were sampled on `grid`, at shifts of up to `radius_px`."""
        return cls(
            warp, grid, correlate_patches(_apply_high_pass(visible, 0), _apply_high_pass(thermal, radius_px), radius_px)
        )

    @classmethod
    def from_pyramids(cls, visible: EdgePyramid, thermal: EdgePyramid, warp: Warp, span_px: int) -> "PatchCorrelation":
        """Sample both pyramids over the overlap at `span_px`, and correlate them at shifts of up to 4 px."""
        grid = build_overlap_grid(warp, span_px)
        return cls.from_edge_fields(
            warp, grid, visible.sample_edge_field(grid), thermal.sample_edge_field(grid, warp), 4
        )

    def compute_agreement(self) -> tuple[float, Size]:
        """Return the z-score of the best shift common to all patches, and that shift as (x, y) grid pixels."""
        side = self.scores.shape[1]
        scores = self.scores.reshape(-1, side * side)
        centred_scores = scores - scores.mean(1, keepdims=True)
        variance = np.einsum("ij,ij->i", centred_scores, centred_scores) / side**2
        weight = 1 / np.sqrt(variance + 1e-3)
        z_scores = weight @ centred_scores / np.sqrt(variance @ weight**2 + 1)
        row, column = divmod(int(z_scores.argmax()), side)
        return float(z_scores.max()), (column - side // 2, row - side // 2)

    def fit_homography(
        self,
        sigmas_px: Sequence[float],
        *,
        similarity_only: bool = False,
        reference: Warp | None = None,
        initial_shift_px: Size = (0, 0),
    ) -> Warp:
        """Return the warp with the MAP homography. With `similarity_only`, fit only translation, scale and roll.

        The prior is centred on `reference` (except for translation), or on a similarity transform if that is None.
        """
        box = self.grid.box
        from_normalized = build_similarity(box.span / 2, 0, box.x, box.y)
        normalized_homography = self.warp.homography @ from_normalized
        prior_offset = (
            _extract_non_similarity_parameters(normalized_homography)
            if reference is None
            else _extract_parameters(invert_matrix(reference.homography @ from_normalized) @ normalized_homography)
        )
        prior_sigmas = PRIOR_SIGMAS if reference is None else REFERENCE_PRIOR_SIGMAS
        parameter_count = 4 if similarity_only else 8
        basis, delta = _build_homography_basis(self.grid.size, parameter_count), np.zeros(8)
        delta[:2] = np.divide(initial_shift_px, _compute_half_span_px(self.grid.size))
        delta[:parameter_count] = self._maximize_posterior(
            basis, prior_sigmas[:parameter_count], prior_offset[:parameter_count], delta[:parameter_count], sigmas_px
        )
        x, y, scale, roll, stretch, shear, px, py = delta.tolist()
        increment = [[1 + scale + stretch, shear - roll, x], [shear + roll, 1 + scale - stretch, y], [-px, -py, 1]]
        return self.warp.compose_with(from_normalized @ increment @ invert_matrix(from_normalized))

    def fit_displacement(self, sigmas_px: Sequence[float]) -> Warp:
        """Return the warp with a MAP-fitted sum of Gaussian radial basis functions added to its displacement field."""
        box, half_span = self.grid.box, self.grid.box.span / 2
        basis = _build_rbf_basis(self.grid.size)
        zeros = np.zeros(basis.shape[2])
        weights = self._maximize_posterior(basis, zeros + RBF_PRIOR_SIGMA, zeros, zeros, sigmas_px).view(np.complex128)
        nodes = (self.warp.visible.sample_points(*DISPLACEMENT_NODES) - (box.x, box.y)) / half_span
        x_basis, y_basis = _evaluate_rbfs(
            self.grid.size, nodes[: DISPLACEMENT_NODES[0], 0], nodes[:: DISPLACEMENT_NODES[0], 1]
        )
        return self.warp.add_displacement(half_span * y_basis @ weights.reshape(y_basis.shape[1], -1) @ x_basis.T)

    def _maximize_posterior(
        self, basis: Array, prior_sigmas: Array, prior_offset: Array, delta: Array, sigmas_px: Sequence[float]
    ) -> Array:
        """Return the MAP parameter change, by one Gauss-Newton step from `delta` for each of `sigmas_px`.

        The prior on `prior_offset + delta` is a zero-mean Gaussian with `prior_sigmas`. `basis` is patches x 2 x
        parameters: the shift in pixels per unit of each parameter.
        """
        log_likelihoods = MATCH_LOG_LIKELIHOOD * np.maximum(self.scores, 0) ** 2
        jacobian, prior_precision = basis.reshape(-1, len(prior_sigmas)), prior_sigmas**-2.0
        for sigma_px in sigmas_px:
            gradients, curvatures = compute_score_derivatives(
                log_likelihoods, (jacobian @ delta).reshape(-1, 2), float(sigma_px)
            )
            normal_matrix = jacobian.T @ (curvatures @ basis).reshape(jacobian.shape) + np.diag(prior_precision)
            gradient = gradients.ravel() @ jacobian - prior_precision * (prior_offset + delta)
            delta = delta + cv2.solve(normal_matrix, gradient[:, None], flags=cv2.DECOMP_CHOLESKY)[1][:, 0]
        return delta


def _apply_high_pass(field: Array, margin_px: int) -> Array:
    """Subtract the 9 x 9 local mean from each plane of `field`, and zero-pad it by `margin_px`.

    Without this filter, any two regions of parallel lines would correlate.
    """
    _, height, width = field.shape
    padded = np.zeros((2, height + 2 * margin_px, width + 2 * margin_px), np.float32)
    for plane, target in zip(field, padded, strict=True):
        np.subtract(plane, cv2.blur(plane, (9, 9)), target[margin_px:, margin_px:][:height, :width])
    return padded


def _compute_half_span_px(size: Size) -> float:
    return float((size[0] * size[1]) ** 0.5 / 2)


def _compute_patch_centres(size: Size) -> tuple[Array, Array]:
    """Return the x and y of each patch relative to the centre of a grid of `size`, in units of half its span."""
    x, y = np.meshgrid(
        *(
            (np.arange(0, side, PATCH_SIZE_PX) + (PATCH_SIZE_PX - side) / 2) / _compute_half_span_px(size)
            for side in size
        )
    )
    return x.ravel(), y.ravel()


@lru_cache(maxsize=32)
def _build_homography_basis(size: Size, parameter_count: int) -> Array:
    """Build the Jacobian of the patches' pixel shifts by the homography parameters: patches x 2 x `parameter_count`."""
    x, y = _compute_patch_centres(size)
    one, zero = np.ones_like(x), np.zeros_like(x)
    basis = np.array([[one, zero, x, -y, x, y, x * x, x * y], [zero, one, y, x, -y, x, x * y, y * y]])
    return np.ascontiguousarray(basis.transpose(2, 0, 1)[..., :parameter_count] * _compute_half_span_px(size))


def _evaluate_rbfs(size: Size, x: Array, y: Array) -> list[Array]:
    """Evaluate the separable Gaussian RBFs of a grid of `size`. Return a positions x RBFs array for `x` and for `y`."""
    counts = (round(side / _compute_half_span_px(size) / RBF_SPACING) + 1 for side in size)
    offsets = (
        positions[:, None] / RBF_SPACING - np.arange(count) + (count - 1) / 2
        for positions, count in zip((x, y), counts, strict=True)
    )
    return [np.exp(-0.5 * (spacings / 0.8) ** 2) for spacings in offsets]


@lru_cache(maxsize=8)
def _build_rbf_basis(size: Size) -> Array:
    """Build the Jacobian of the patches' pixel shifts by the RBF weights: patches x 2 x (2 * RBF count)."""
    x_basis, y_basis = _evaluate_rbfs(size, *_compute_patch_centres(size))
    values = (y_basis[:, :, None] * x_basis[:, None]).reshape(len(y_basis), 1, -1) * _compute_half_span_px(size)
    return np.kron(values, np.eye(2)[None])


def _extract_parameters(homography: Array) -> Array:
    """Return the 8 fit parameters of a near-identity `homography`, with the translation set to 0."""
    (a, b, _), (c, d, _), (px, py, _) = (homography / homography[2, 2]).tolist()
    return np.array([0, 0, (a + d) / 2 - 1, (c - b) / 2, (a - d) / 2, (b + c) / 2, -px, -py])


def _extract_non_similarity_parameters(homography: Array) -> Array:
    """Return the 8 fit parameters of `homography`, with all but stretch, shear and perspective set to 0."""
    h = homography / homography[2, 2]
    linear = h[:2, :2] - np.outer(h[:2, 2], h[2, :2])
    (a, b), (_, c) = linear.T @ linear
    return np.array([0, 0, 0, 0, (a - c) / (a + c) / 2, b / (a + c), -h[2, 0], -h[2, 1]])
