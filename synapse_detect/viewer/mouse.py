"""From a press of the mouse to a click, or to a drawn path."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from synapse_detect.review import Place
from synapse_detect.viewer.canvas import Canvas

CLICK_SLACK_PX = 4
LEFT_BUTTON = 1
DRAGGING_TOOLS = ("Region", "Outline", "Direction")


def follow_press(
    event: Any,
    canvas: Canvas,
    tool: str,
    click: Callable[[Place, bool], None],
    finish_drag: Callable[[list[Place]], None],
) -> Iterator[None]:
    """napari resumes this at each move of the mouse, and last at its release."""
    path, start_px = [canvas.place_at(event.position)], event.pos
    is_left, is_drag = event.button == LEFT_BUTTON, False
    is_drawing, could_pan = is_left and tool in DRAGGING_TOOLS, canvas.camera.mouse_pan
    canvas.camera.mouse_pan = could_pan and not is_drawing
    yield
    while event.type == "mouse_move":
        is_drag |= math.dist(event.pos, start_px) > CLICK_SLACK_PX
        path = [*(path if tool == "Outline" else path[:1]), canvas.place_at(event.position)]
        if is_drawing and tool == "Region":
            canvas.draw_regions((*path[0][2:], *path[-1][2:]))
        elif is_drawing:
            canvas.draw_path([place[2:] for place in path])
        yield
    canvas.camera.mouse_pan = could_pan
    if not is_drag:
        click(path[0], is_left)
    elif is_drawing:
        finish_drag([*path, canvas.place_at(event.position)])
