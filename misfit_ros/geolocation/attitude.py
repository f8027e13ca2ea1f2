"""Conversions between Euler angles, ROS quaternions and rotation matrices, in an east-north-up world (REP 103)."""

import math

import cv2
import numpy as np

from misfit_ros.frames import Array

LINK_FROM_OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
"""Rotation from a camera's optical frame (right, down, forward) to its link frame (forward, left, up)."""


def compute_optical_axes(yaw_deg: float, pitch_deg: float, roll_deg: float) -> Array:
    """Return the 3 x 3 rotation whose columns are the camera's right, down and forward axes in east-north-up.

    Yaw is clockwise from north, pitch is up from level, and roll is right side down, applied in that order.
    """
    heading = convert_rotvec_to_matrix((0, 0, math.radians(90 - yaw_deg)))
    return (
        heading
        @ convert_rotvec_to_matrix((0, math.radians(-pitch_deg), 0))
        @ convert_rotvec_to_matrix((math.radians(roll_deg), 0, 0))
        @ LINK_FROM_OPTICAL
    )


def compute_euler_angles(axes: Array) -> tuple[float, float, float]:
    """Return (yaw, pitch, roll) in degrees for the 3 x 3 optical `axes`; the inverse of `compute_optical_axes`.

    At nadir the yaw is arbitrary (gimbal lock), and the roll is computed to be consistent with it.
    """
    east, north, up = axes[:, 2]
    yaw_deg, pitch_deg = math.degrees(math.atan2(east, north)), math.degrees(math.atan2(up, math.hypot(east, north)))
    cos_roll, sin_roll, _ = axes[:, 0] @ compute_optical_axes(yaw_deg, pitch_deg, 0)
    return yaw_deg, pitch_deg, math.degrees(math.atan2(sin_roll, cos_roll))


def convert_rotvec_to_matrix(vector: tuple[float, float, float] | Array) -> Array:
    """Return the 3 x 3 rotation about `vector` by its norm in radians."""
    return cv2.Rodrigues(np.array(vector, float))[0]


def interpolate_rotation(start: Array, end: Array, fraction: float) -> tuple[Array, float]:
    """Return the spherical linear interpolation of two 3 x 3 rotations, and the angle between them in degrees."""
    vector = cv2.Rodrigues(start.T @ end)[0].ravel()
    rotation = end if fraction == 1 else start @ convert_rotvec_to_matrix(vector * fraction)
    return rotation, math.degrees(math.hypot(*vector))


def convert_quaternion_to_matrix(x: float, y: float, z: float, w: float) -> Array:
    """Return the 3 x 3 rotation matrix of a quaternion, which need not be normalised."""
    length = math.hypot(x, y, z)
    return convert_rotvec_to_matrix(np.array([x, y, z]) * (2 * math.atan2(length, w) / length if length else 0))


def convert_matrix_to_quaternion(rotation: Array) -> tuple[float, float, float, float]:
    """Return the unit quaternion (x, y, z, w) of a 3 x 3 rotation matrix, with w >= 0."""
    vector = cv2.Rodrigues(rotation)[0].ravel()
    half = float(np.linalg.norm(vector)) / 2
    x, y, z = (vector / 2 * np.sinc(half / math.pi)).tolist()
    return x, y, z, math.cos(half)
