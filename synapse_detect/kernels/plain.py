"""The primitives in plain PyTorch: their definition, and the reference for every faster body.

`layers` is (n, height, width) float32. `points` is (m, 3) float32: layer index, y, x, with integers at pixel
centres.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

REFINEMENT_STEPS = 5
GRID_STRIDE = 1 << 21


def shrunk_length(length: int, factor: float) -> int:
    return max(1, int(length / factor))


def gaussian_radius_px(sigma_px: float) -> int:
    return math.ceil(3 * sigma_px)


def shrink(layers: Tensor, factor: float) -> Tensor:
    """(n, h, w) of any type -> (n, h / factor, w / factor) float32: the mean over each new pixel's area.

    `factor` is at least 1. What does not fill a whole new pixel at the far edges is dropped. An area of
    one value stays exactly constant, or padding could not be told from tissue.
    """
    result = layers.float()
    if factor == int(factor) and factor <= min(layers.shape[1:]):
        return F.avg_pool2d(result[:, None], int(factor))[:, 0]
    for axis in (1, 2):
        length = result.shape[axis]
        start = (
            torch.arange(shrunk_length(length, factor), device=layers.device, dtype=torch.float64) * factor
        )
        source = start.floor() + torch.arange(math.ceil(factor) + 1, device=layers.device)[:, None]
        overlap = (torch.minimum(source + 1, start + factor) - torch.maximum(source, start)).clamp(min=0)
        taps = result.movedim(axis, -1)[..., source.long().clamp(max=length - 1)]
        change = ((taps - taps[..., :1, :]) * (overlap / factor).float()).sum(-2)
        result = (taps[..., 0, :] + change).movedim(-1, axis)
    return result.contiguous()


def constant_runs(layers: Tensor, length_px: int) -> Tensor:
    """(n, h, w) -> bool: the pixels in a row or column of `length_px` equal values, or equal end to end."""
    found = torch.zeros_like(layers, dtype=torch.bool)
    for axis in (1, 2):
        length = layers.shape[axis]
        changes = layers.diff(dim=axis, prepend=layers.narrow(axis, 0, 1)) != 0
        run = changes.cumsum(axis)
        run_lengths = torch.zeros_like(run).scatter_add_(axis, run, torch.ones_like(run))
        found |= run_lengths.gather(axis, run) >= min(length_px, length)
    return found


def cell_moments(layers: Tensor, side_px: int) -> Tensor:
    """(n, h, w) -> (n, 3, h // side, w // side): each square's mean, neighbours' covariance and variance.

    Neighbours are those in a row or a column of the square.
    """
    cells = layers.unfold(1, side_px, side_px).unfold(2, side_px, side_px)
    mean = cells.mean((3, 4))
    cells = cells - mean[..., None, None]
    products = (cells[..., 1:] * cells[..., :-1]).sum((3, 4)) + (cells[..., 1:, :] * cells[..., :-1, :]).sum(
        (3, 4)
    )
    return torch.stack([mean, products / max(2 * side_px * (side_px - 1), 1), cells.square().mean((3, 4))], 1)


def cell_greys(layers: Tensor, side_px: int) -> Tensor:
    """(n, h, w) -> (n, 3, h // side, w // side): each square's least value, edge value and greatest value.

    The second is the mean weighted by the squared gradient. Edge pixels repeat outwards.
    """
    padded = F.pad(layers[:, None], (1, 1, 1, 1), mode="replicate")[:, 0]
    down, across = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1], padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    cells, weights = (
        part.unfold(1, side_px, side_px).unfold(2, side_px, side_px)
        for part in (layers, down**2 + across**2 + 1e-12)
    )
    edge = (cells * weights).sum((3, 4)) / weights.sum((3, 4))
    return torch.stack([cells.amin((3, 4)), edge, cells.amax((3, 4))], 1)


def standardise(layers: Tensor, lighting: Tensor, limit: float) -> Tensor:
    """(n, h, w) -> `(layers - mean) / deviation`, clamped to within `limit` of 0.

    Both are planes. `lighting` is (n, 2, 3): for the mean and for the deviation, the value at pixel (0, 0)
    and the change per row and per column.
    """
    y, x = (torch.arange(side, device=layers.device) for side in layers.shape[1:])
    origin, per_row, per_column = lighting[..., None, None].unbind(2)
    mean, deviation = (origin + per_row * y[:, None] + per_column * x).unbind(1)
    return ((layers - mean) / deviation).clamp(-limit, limit)


def relight(layers: Tensor, lighting: Tensor, cell_px: float, limit: float) -> Tensor:
    """As `standardise`, with (n, 2, rows, columns) `lighting`, bilinear between the cells' middles."""
    for axis, length in ((3, layers.shape[2]), (2, layers.shape[1])):
        lighting = stretched(lighting, axis, length, cell_px)
    return ((layers - lighting[:, 0]) / lighting[:, 1]).clamp(-limit, limit)


def stretched(cells: Tensor, axis: int, length_px: int, cell_px: float) -> Tensor:
    last = cells.shape[axis] - 1
    at = ((torch.arange(length_px, device=cells.device) + 0.5) / cell_px - 0.5).clamp(0, last)
    before, after = (
        cells.index_select(axis, index) for index in (at.long(), (at.long() + 1).clamp(max=last))
    )
    return before.lerp(after, at.frac().view(-1, *[1] * (cells.ndim - 1 - axis)))


def blur(layers: Tensor, sigma_px: float) -> Tensor:
    """(n, h, w) -> the same, under a Gaussian cut at 3 sigma. Edge pixels repeat outwards."""
    radius = gaussian_radius_px(sigma_px)
    weights = (-0.5 * (torch.arange(-radius, radius + 1, device=layers.device) / sigma_px) ** 2).softmax(0)
    padded = F.pad(layers[:, None], (radius,) * 4, mode="replicate")[:, 0]
    # Not a convolution: cuDNN would round it to TF32, which is coarser than a difference of Gaussians.
    rows = (padded.unfold(1, len(weights), 1) * weights).sum(-1)
    return (rows.unfold(2, len(weights), 1) * weights).sum(-1)


def diffuse(layers: Tensor, steps: int, edge_contrast: float, rate: float, rational: bool) -> Tensor:
    """(n, h, w) -> the same, after explicit Perona-Malik steps on 4 neighbours. Nothing crosses the edge."""
    for _ in range(steps):
        change = torch.zeros_like(layers)
        for axis in (1, 2):
            gradient = layers.diff(dim=axis)
            ratio = (gradient / edge_contrast) ** 2
            flux = gradient / (1 + ratio) if rational else gradient * torch.exp(-ratio)
            change.narrow(axis, 0, flux.shape[axis]).add_(flux)
            change.narrow(axis, 1, flux.shape[axis]).sub_(flux)
        layers = layers + rate * change
    return layers


def scale_space_extrema(differences: Tensor, min_contrast: float, max_edge_ratio: float) -> Tensor:
    """(n, levels, h, w) differences of Gaussians -> (m, 4) refined extrema: layer, y, x, level.

    Lowe 2004, sections 3.1 and 4. The rows are in the raster order of the unrefined extrema, and two of them
    may refine to one point.
    """
    if min(differences.shape[1:]) < 3:
        return differences.new_zeros(0, 4)
    inner = differences[:, 1:-1, 1:-1, 1:-1]
    highest = F.max_pool3d(differences[:, None], 3, 1)[:, 0]
    lowest = -F.max_pool3d(-differences[:, None], 3, 1)[:, 0]
    floor = min_contrast / 2
    seeds = ((inner >= highest) & (inner > floor) | (inner <= lowest) & (inner < -floor)).nonzero()
    return refine_extrema(differences, seeds[:, 0], seeds[:, 1:] + 1, min_contrast, max_edge_ratio)


def refine_extrema(
    differences: Tensor, layer: Tensor, at: Tensor, min_contrast: float, max_edge_ratio: float
) -> Tensor:
    """Fit a quadratic around each (level, y, x) row of `at`, moving to the cell that holds its peak."""
    last = at.new_tensor(differences.shape[1:]) - 2
    around = torch.arange(-1, 2, device=at.device)
    inside = torch.ones_like(layer, dtype=torch.bool)
    for _ in range(REFINEMENT_STEPS):
        level, y, x = (at[:, axis, None] + around for axis in range(3))
        cube = differences[
            layer[:, None, None, None], level[:, :, None, None], y[:, None, :, None], x[:, None, None, :]
        ]
        gradient, hessian = _derivatives(cube)
        step = -torch.linalg.solve_ex(hessian, gradient).result.nan_to_num(1e6).clamp(-1e6, 1e6)
        settled = (step.abs() < 0.5).all(1)
        moved = at + step.round().long()
        inside &= ((moved >= 1) & (moved <= last)).all(1)
        at = torch.where(inside[:, None], moved, at)
    contrast = cube[:, 1, 1, 1] + 0.5 * (gradient * step).sum(1)
    trace = hessian[:, 1, 1] + hessian[:, 2, 2]
    determinant = hessian[:, 1, 1] * hessian[:, 2, 2] - hessian[:, 1, 2] ** 2
    not_an_edge = trace**2 * max_edge_ratio < (max_edge_ratio + 1) ** 2 * determinant
    keep = inside & settled & (contrast.abs() >= min_contrast) & not_an_edge
    return torch.column_stack([layer, (at + step).roll(-1, 1)])[keep]


def _derivatives(cube: Tensor) -> tuple[Tensor, Tensor]:
    """(m, 3, 3, 3) -> central-difference gradient (m, 3) and Hessian (m, 3, 3) at the middle."""
    lines = torch.stack([cube[:, :, 1, 1], cube[:, 1, :, 1], cube[:, 1, 1, :]], 1)
    planes = torch.stack([cube[:, 1], cube[:, :, 1], cube[:, :, :, 1]], 1)
    yx, sx, sy = ((planes[..., 2, 2] - planes[..., 2, 0] - planes[..., 0, 2] + planes[..., 0, 0]) / 4).T
    ss, yy, xx = (lines[..., 0] + lines[..., 2] - 2 * lines[..., 1]).T
    hessian = torch.stack([ss, sy, sx, sy, yy, yx, sx, yx, xx], 1).view(-1, 3, 3)
    return (lines[..., 2] - lines[..., 0]) / 2, hessian


def climb(mass: Tensor, points: Tensor, disk: Tensor, max_steps: int, max_travel_px: float) -> Tensor:
    """(m, 3) points -> (m, 4): each moved to the centroid of `mass` under `disk`, again and again.

    The last column is the weighted mass of the last disk.

    `disk` is a square of odd side. It sits on whole pixels, so points that come to rest on one pixel get the
    very same centroid. A point stops where its next centroid would lie beyond `max_travel_px` from its start.
    """
    radius = len(disk) // 2
    padded = F.pad(mass, (radius,) * 4)
    span = torch.arange(len(disk), device=mass.device)
    layer, start = points[:, 0, None, None].long(), points[:, 1:]
    last = points.new_tensor(mass.shape[1:]) - 1
    position, total = start, start.new_zeros(len(start))
    for _ in range(max_steps):
        pixel = (position + 0.5).floor().clamp(min=0).minimum(last)
        y, x = pixel.long().T
        weights = padded[layer, y[:, None, None] + span[:, None], x[:, None, None] + span] * disk
        moments = torch.stack([weights.sum(2), weights.sum(1)], 1) * (span - radius)
        total = weights.sum((1, 2))
        centroid = pixel + moments.sum(2) / total.clamp(min=1e-12)[:, None]
        within_reach = (centroid - start).square().sum(1, keepdim=True) <= max_travel_px**2
        position = torch.where(within_reach, centroid, position)
    return torch.column_stack([points[:, 0], position, total])


def sample_patches(layers: Tensor, points: Tensor, axes: Tensor, size_px: int) -> Tensor:
    """(m, 3) centres -> (m, size, size) bilinear patches, zero outside the layer.

    `axes` is (m, 2, 2): `axes[i, 0]` is the (y, x) step from one patch row to the next, and `axes[i, 1]` from
    one column to the next.
    """
    height, width = layers.shape[1:]
    span = torch.arange(size_px, device=layers.device) - (size_px - 1) / 2
    down, across = axes[:, 0, :, None, None], axes[:, 1, :, None, None]
    y, x = (points[:, 1:, None, None] + down * span[:, None] + across * span).unbind(1)
    layer = points[:, 0, None, None].long()
    patches = torch.zeros_like(y)
    for row in (y.floor(), y.floor() + 1):
        for column in (x.floor(), x.floor() + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            value = layers[layer, row.long().clamp(0, height - 1), column.long().clamp(0, width - 1)]
            patches += value * inside * (1 - (y - row).abs()) * (1 - (x - column).abs())
    return patches


def sample_cubes(
    layers: Tensor, centres: Tensor, steps: Tensor, ends: Tensor, shape: tuple[int, int, int]
) -> Tensor:
    """(m, 3) centres in voxels -> (m, *shape) trilinear cubes.

    `steps[i, a]` is the (z, y, x) step along axis a of cube i. That cube is zero beside the layers, and
    beyond the first and the last of its stack, which `ends[i]` names. It fades out over one voxel.
    """
    spans = [torch.arange(side, device=layers.device) - (side - 1) / 2 for side in shape]
    places = centres[:, None] + torch.cartesian_prod(*spans) @ steps
    low = F.pad(ends[:, None, :1], (0, 2))
    high = torch.cat([ends[:, None, 1:], low[..., 1:] + ends.new_tensor(layers.shape[1:]) - 1], 2)
    inside = places.clamp(low, high)
    first, cubes = inside.floor(), torch.zeros_like(places[..., 0])
    for corner in torch.cartesian_prod(*[torch.arange(2, device=layers.device)] * 3):
        z, y, x = (first.long() + corner).minimum(high).unbind(2)
        cubes += layers[z, y, x] * (1 - (inside - first - corner).abs()).prod(2)
    return (cubes * (1 - (places - inside).abs().sum(2)).clamp(min=0)).view(len(centres), *shape)


def neighbours_within(queries: Tensor, points: Tensor, radius: float) -> Tensor:
    """(q, 3) and (m, 3) -> (2, pairs) indices of each query and each point of its layer within `radius`.

    The query index ascends. The cost grows with the points and the pairs, not with their product.
    """
    sorted_keys, order = grid_keys(points, radius).sort(stable=True)
    # Three cells side by side have consecutive keys, so each row of the 3 x 3 neighbourhood is one range.
    rows = grid_keys(queries, radius)[:, None] + GRID_STRIDE * torch.arange(-1, 2, device=points.device)
    begin = torch.searchsorted(sorted_keys, rows - 1).flatten()
    counts = torch.searchsorted(sorted_keys, rows + 1, right=True).flatten() - begin
    ranges = torch.repeat_interleave(counts)
    place = torch.arange(len(ranges), device=points.device) - (counts.cumsum(0) - counts)[ranges]
    query, point = ranges // 3, order[begin[ranges] + place]
    near = (queries[query, 1:] - points[point, 1:]).square().sum(1) <= radius**2
    return torch.stack([query, point])[:, near]


def grid_keys(points: Tensor, cell_size: float) -> Tensor:
    """(m, 3) -> each point's grid cell, as one integer that sorts by layer, row and column."""
    y, x = ((points[:, 1:] / cell_size).floor().long() + GRID_STRIDE // 2).T
    return (points[:, 0].long() * GRID_STRIDE + y) * GRID_STRIDE + x


def link_completely(points: Tensor, pairs: Tensor) -> Tensor:
    """(m, 3) points and their `neighbours_within` -> (m,) the first member of each one's cluster.

    Complete linkage: the nearest two clusters merge, as long as all their members are neighbours. It is
    reducible, so each round can merge every pair that is mutually nearest. Ties may fall either way.
    """
    count, (first, second) = len(points), pairs
    distance = (points[first] - points[second]).square().sum(1).masked_fill_(first == second, math.inf)
    clusters = own = torch.arange(count, device=points.device)
    while len(first):
        # One integer orders by distance and then by index, as the bits of a positive float order like it.
        ranks = (distance.view(torch.int32).long() << 32) + second
        nearest = own.scatter_reduce(0, first, ranks, "amin", include_self=False) & 0xFFFFFFFF
        is_merged = (nearest[nearest] == own) & (nearest != own)
        merged, parts = own.minimum(nearest).where(is_merged, own), 1 + is_merged
        clusters = merged[clusters]
        links, order = (merged[first] * count + merged[second]).sort()
        starts, stops = (torch.searchsorted(links, links, right=right) for right in (False, True))
        distance = torch.zeros_like(distance).scatter_reduce_(0, starts, distance[order], "amax")
        first, second = links // count, links % count
        # Merged clusters are within the limit of each other only if all pairs of their parts were.
        is_alive = (stops - starts == parts[first] * parts[second]) & (first != second)
        alive = (is_alive & (links.diff(prepend=links[:1] - 1) > 0)).nonzero()[:, 0]
        first, second, distance = first[alive], second[alive], distance[alive]
    return clusters
