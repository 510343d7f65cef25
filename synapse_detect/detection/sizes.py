"""From the outlines that were taken in blocks to the profiles' lengths and the synapses' areas."""

import numpy as np

from synapse_detect.stages.ribbons import VERTICES

# The depth of the dense stain across a cleft.
DENSITY_NM = 50.0
# Cut across, stain is thinner than the first width. An outline stops at about 210 nm however wide it is.
FACE_ON_WIDTHS_NM = (140.0, 180.0)
# Points on the way from a sheet's centre to its rim, and between two of its rays.
RADIAL_STEPS, AROUND_STEPS = 10, 4
SHEETS_AT_ONCE = 256


def lengths_nm(outlines_nm: np.ndarray) -> np.ndarray:
    """(m, VERTICES, 2) -> (m,) between the farthest points, lengthened as the midline bends. NaN for none."""
    points = outlines_nm.astype(np.float32).view(np.complex64)[..., 0]
    widest_nm = np.abs(points[:, : VERTICES // 2 + 1, None] - points[:, None, VERTICES // 2 :]).max(
        (1, 2), initial=0
    )
    # Few points, or the roughness of the sides would add to it.
    at = np.array([0, VERTICES // 6, VERTICES // 3, VERTICES // 2])
    midline = (points[:, at] + points[:, -at]) / 2
    along_nm = np.abs(np.diff(midline)).sum(1)
    return np.where(widest_nm > 0, np.maximum(widest_nm, along_nm), np.nan)


def face_on_diameters_nm(outlines_nm: np.ndarray) -> np.ndarray:
    """(m, VERTICES, 2) -> (m,) the length of those that fill their outline's width, and 0 for thin ones.

    Such a profile is a synapse that lies in the section. Its width was not measured, so it is taken as round.
    """
    widths_nm = np.linalg.norm(outlines_nm[:, VERTICES // 4] - outlines_nm[:, -VERTICES // 4], axis=1)
    lengths = np.nan_to_num(lengths_nm(outlines_nm - outlines_nm[:, :1]))
    return lengths * np.interp(widths_nm, FACE_ON_WIDTHS_NM, (0, 1))


def linked_areas_um2(outlines_nm: np.ndarray, owners: np.ndarray, thickness_nm: float) -> np.ndarray:
    """For each synapse, from the (m, VERTICES, 2) outlines of its profiles, as they lie in the image.

    A flat surface is the root of the squares of its two shadows: on a wall, and on the section.
    """
    count, lengths = owners.max(initial=-1) + 1, lengths_nm(outlines_nm - outlines_nm[:, :1])
    points = outlines_nm[..., 0] + 1j * outlines_nm[..., 1]
    chords = (points[:, VERTICES // 2] - points[:, 0]) ** 2  # Squared, so that their direction has no sign.
    along = np.exp(0.5j * np.angle(np.bincount(owners, chords.real) + 1j * np.bincount(owners, chords.imag)))
    across_nm = (points[:, [VERTICES // 4, -VERTICES // 4]] / along[owners, None]).imag
    low, high, longest = np.full(count, np.inf), np.full(count, -np.inf), np.zeros(count)
    np.minimum.at(low, owners, across_nm.min(1))
    np.maximum.at(high, owners, across_nm.max(1))
    np.fmax.at(longest, owners, lengths)
    extent_nm = high - low
    np.maximum.at(extent_nm, owners, face_on_diameters_nm(outlines_nm))
    floor_nm2 = np.pi / 4 * longest * (extent_nm - DENSITY_NM).clip(0, longest)
    return np.hypot(np.bincount(owners, lengths, count) * thickness_nm, floor_nm2) / 1e6


def cut_sheets(rings_nm: np.ndarray, z_nm: np.ndarray, thickness_nm: float) -> np.ndarray:
    """(m, VERTICES, 3) rings of sheets -> (m, VERTICES, 2) their outlines in a layer at each (m,) depth."""
    starts = range(0, len(z_nm), SHEETS_AT_ONCE)
    parts = [
        _cut(rings_nm[at : at + SHEETS_AT_ONCE], z_nm[at : at + SHEETS_AT_ONCE], thickness_nm)
        for at in starts
    ]
    return np.concatenate([np.empty((0, VERTICES, 2)), *parts])


def _cut(rings_nm: np.ndarray, z_nm: np.ndarray, thickness_nm: float) -> np.ndarray:
    surface = _SURFACE @ rings_nm.astype(np.float32)
    level = rings_nm[:, 0, 1:] - rings_nm[:, VERTICES // 4, 1:]
    direction = np.exp(1j * np.arctan2(level[:, 1], level[:, 0]))[:, None]
    turned = (surface[..., 1] + 1j * surface[..., 2]) / direction
    # A layer that only grazes the sheet still gets its nearest part.
    away_nm = np.abs(surface[..., 0] - z_nm[:, None])
    is_in = away_nm <= np.maximum(away_nm.min(1, keepdims=True) + 10, max(thickness_nm, 25) / 2)
    first, last = np.where(is_in, turned.real, np.inf).min(1), np.where(is_in, turned.real, -np.inf).max(1)
    angles = np.arange(VERTICES) * (2 * np.pi / VERTICES)
    knots = ((first + last) / 2)[:, None] - np.maximum(last - first, DENSITY_NM)[:, None] / 2 * np.cos(angles)
    # The outermost point near each knot, on that knot's side.
    sides = np.where(np.arange(VERTICES) < VERTICES // 2, 1, -1)
    beside_nm = (np.abs(turned.real[:, None] - knots[..., None]) - 15).clip(0) * 3 + 1e4 * ~is_in[:, None]
    outermost = (turned.imag[:, None] * sides[:, None] - beside_nm).argmax(2)
    across = (
        np.take_along_axis(turned.imag, outermost, 1) + DENSITY_NM / 2 * sides * np.abs(np.sin(angles)) ** 0.4
    )
    outlines = (knots + 1j * across) * direction
    return np.stack([outlines.real, outlines.imag], 2) * rings_nm.any((1, 2), keepdims=True)


def _surface_weights() -> np.ndarray:
    """(points, VERTICES): many points of a sheet as mixtures of its rim, its inner ring and its centre."""
    rays = VERTICES // 2
    rim, inner = np.split(np.eye(VERTICES), 2)
    centre = (2 * inner - rim).mean(0)
    spokes = [
        rim + (inner - rim) * 2 * share if share <= 0.5 else inner + (centre - inner) * (2 * share - 1)
        for share in np.arange(RADIAL_STEPS) / RADIAL_STEPS
    ]
    shares = np.arange(AROUND_STEPS) / AROUND_STEPS
    around = [
        ring + share * (ring[np.arange(1, rays + 1) % rays] - ring) for ring in spokes for share in shares
    ]
    return np.concatenate(around).astype(np.float32)


_SURFACE = _surface_weights()
