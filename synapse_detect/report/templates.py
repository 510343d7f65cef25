"""Fill a page's template. All text is escaped, and pictures are part of the page."""

import base64
import math
from typing import Any

import cv2
import jinja2
import numpy as np

JPEG_QUALITY = 85


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("synapse_detect.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"fixed": _fixed, "percent": _percent, "jpeg": _jpeg}
    return environment.get_template(template).render(**values)


def _fixed(value: float, decimals: int = 2) -> str:
    return "–" if math.isnan(value) else f"{value:.{decimals}f}"


def _percent(share: float, decimals: int = 0) -> str:
    return "–" if math.isnan(share) else f"{share:.{decimals}%}"


def _jpeg(picture: np.ndarray) -> str:
    content = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
    return data_address("jpeg", content.tobytes())


def data_address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
