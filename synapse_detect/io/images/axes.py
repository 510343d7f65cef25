"""Decides which stored axis is depth, and refuses to guess."""

from dataclasses import dataclass

from synapse_detect.errors import InputError
from synapse_detect.io.images.reader import Index, Reader
from synapse_detect.io.options import ImageOptions

RGB = slice(0, 3)


@dataclass(frozen=True)
class AxisRoles:
    """One letter per stored axis, and the position that is read on each axis other than Z, Y and X."""

    letters: str
    positions: Index

    def index(self, z: int, rows: slice, columns: slice) -> Index:
        """The index of a window in the stored array."""
        moving: dict[str, int | slice] = {"Z": z, "Y": rows, "X": columns}
        return tuple(moving.get(a, fixed) for a, fixed in zip(self.letters, self.positions, strict=True))

    def window_axes(self) -> str:
        """The axes that remain after indexing, in stored order."""
        kept = zip(self.letters, self.positions, strict=True)
        return "".join(letter for letter, position in kept if letter in "YX" or position == RGB)


def long_axes(reader: Reader) -> list[int]:
    """The axes that users see and name: those longer than 1, and Y and X."""
    return [axis for axis, size in enumerate(reader.shape) if size > 1 or reader.axes[axis] in "YX"]


def describe_axes(reader: Reader) -> str:
    """Such as "ZYX (20 × 620 × 1024)"."""
    axes = long_axes(reader)
    return f"{''.join(reader.axes[a] for a in axes)} ({' × '.join(str(reader.shape[a]) for a in axes)})"


def assign_roles(label: str, reader: Reader, options: ImageOptions) -> AxisRoles:
    """Raise InputError, naming the option that settles it, unless each axis has one clear role."""
    letters = _letters(label, reader, options.axes)
    sizes = {letter: size for letter, size in zip(letters, reader.shape, strict=True) if letter != "-"}
    found = f"{label}: has the axes {describe_axes(reader)}"
    if "T" in sizes:
        raise InputError(
            f"{found}, and time is not taken for depth; if T is depth pass {_axes_flag(letters, 'T')}, "
            "or name it C there and pick a time point with --channel"
        )
    if len(sizes) < len(letters.replace("-", "")) or not set("YX") <= set(sizes) <= set("ZYXCS"):
        raise InputError(f"{found}, whose meaning is unclear; name them with --axes, as in --axes ZCYX")

    channel_axis = "C" if "C" in sizes else "S"
    channel_count = sizes.get(channel_axis, 1 if reader.palette is None else 3)
    if (options.channel is None and "C" in sizes) or (options.channel or 0) >= channel_count:
        if_depth = f", or pass {_axes_flag(letters, 'C')} if C is depth" if set(sizes) == set("CYX") else ""
        raise InputError(f"{found}; pick a channel with --channel 0 to {channel_count - 1}{if_depth}")
    positions: dict[str, int | slice] = {"S": RGB if sizes.get("S", 1) >= RGB.stop else 0}
    if options.channel is not None:
        positions[channel_axis] = options.channel
    return AxisRoles(letters, tuple(positions.get(letter, 0) for letter in letters))


def _axes_flag(letters: str, depth_letter: str) -> str:
    swapped = letters.translate(str.maketrans(f"{depth_letter}Z", "ZC", "-S"))
    return f"--axes {swapped}"


def _letters(label: str, reader: Reader, given: str | None) -> str:
    """A letter for each stored axis, with "-" for those of length 1."""
    axes = long_axes(reader)
    letters = {axis: reader.axes[axis] for axis in axes}
    without_colours = [axis for axis in axes if letters[axis] != "S"]
    if given is not None:
        for named in (axes, without_colours, range(len(reader.shape))):
            if len(named) == len(given):
                renamed = zip(named, given.upper(), strict=True)
                letters |= {axis: letter for axis, letter in renamed if axis in letters or letter in "YX"}
                break
        else:
            if len(without_colours) > 2:  # else a single layer in a batch of stacks
                raise InputError(
                    f"{label}: has the axes {describe_axes(reader)}; give --axes a letter for each"
                )
        moves_plane = any(letters[axis] != reader.axes[axis] for axis in axes if reader.axes[axis] in "YX")
        if moves_plane and not reader.can_slice_any_axis:
            raise InputError(f"{label}: has the axes {describe_axes(reader)}; keep Y and X there in --axes")
    joined = "".join(letters.get(axis, "-") for axis in range(len(reader.shape)))
    return joined.replace("Q", "Z") if joined.count("Q") == 1 and "Z" not in joined else joined
