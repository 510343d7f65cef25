"""The parts of the panel that know nothing of a review."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtGui import QImage, QKeySequence, QPixmap, QShortcut
from qtpy.QtWidgets import (
    QApplication,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QProgressBar,
    QPushButton,
    QSizePolicy,
    QWidget,
)

from synapse_detect.errors import InputError
from synapse_detect.model import Neighbour, Origin
from synapse_detect.progress import Progress

PICTURE_SIDE_PX, SCREEN_MARGIN_PX = 96, 40


class Text(QLabel):
    """Plain text, whatever a file's name holds, that never widens the panel."""

    def __init__(self, text: str = "") -> None:
        super().__init__(text)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        policy = self.sizePolicy()
        policy.setHorizontalPolicy(QSizePolicy.Policy.Ignored)
        self.setSizePolicy(policy)


def button(text: str, action: Callable[[], object], tip: str = "") -> QPushButton:
    widget = QPushButton(text)
    widget.setToolTip(tip)
    widget.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # The arrow keys stay with napari, and step through layers.
    widget.clicked.connect(lambda: action())
    return widget


def row(*widgets: QWidget, within: QWidget | None = None) -> QWidget:
    widget = within or QWidget()
    layout = QHBoxLayout(widget)
    layout.setContentsMargins(0, 0, 0, 0)
    for member in widgets:
        layout.addWidget(member)
    return widget


def fill_screen(viewer: Any, dock: Any) -> None:
    """A large window with only `dock` beside the whole image. napari's Window menu brings back its own."""
    window = dock.parent()
    for other in window.findChildren(type(dock)):
        other.setVisible(other is dock)
    screen = window.screen().availableGeometry()
    window.setGeometry(screen.adjusted(*[SCREEN_MARGIN_PX] * 2, *[-SCREEN_MARGIN_PX] * 2))
    window.resizeDocks([dock], [dock.widget().minimumWidth()], Qt.Orientation.Horizontal)
    QApplication.processEvents()  # Only then does the canvas know its new size.
    viewer.reset_view()


def shortcut(owner: QWidget, key: str, action: Callable[[], object]) -> None:
    made = QShortcut(QKeySequence(key), owner)
    made.setAutoRepeat(False)
    made.setContext(Qt.ShortcutContext.ApplicationShortcut)  # The panel may be floating.
    made.activated.connect(action)


class TypeKeys(QLineEdit):
    """Names between commas. The keys 1 to 9 choose one, and 0 none."""

    def __init__(self, names: Sequence[str], choose: Callable[[str | None], object]) -> None:
        super().__init__(", ".join(names))
        self.setPlaceholderText("Types for keys 1, 2, …: spine, shaft")
        self.setToolTip(
            "Name the types, between commas. Keys 1 to 9 give one to the selected synapse; 0 clears it"
        )
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.returnPressed.connect(self.clearFocus)

        def press(number: int) -> None:
            names = [None, *filter(None, map(str.strip, self.text().split(",")))]
            if number < len(names):
                choose(names[number])

        for number in range(10):
            shortcut(self, str(number), partial(press, number))


class Message(Text):
    def say(self, text: str, is_error: bool = False) -> None:
        self.setStyleSheet("color: white; background: #8c2f2f; padding: 4px" if is_error else "")
        self.setText(text[:1].upper() + text[1:] if ":" not in text.partition(" ")[0] else text)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Show whatever goes wrong, in place of a traceback."""
        try:
            yield
        except CancelledError:
            self.say("Cancelled.")
        except InputError as error:
            self.say(str(error), is_error=True)
        except OSError as error:
            self.say(f"Not done: {error}; check the path, its permissions and the free space", is_error=True)
        except Exception as error:
            self.say(f"Unexpected {type(error).__name__}: {error}. Your marks are saved.", is_error=True)


class Background(QWidget):
    """One long piece of work at a time, with its progress and a button that cancels it."""

    def __init__(self) -> None:
        super().__init__()
        self._bar, self.cancel_button = QProgressBar(), button("Cancel", self.cancel)
        row(self._bar, self.cancel_button, within=self)
        self._pool = ThreadPoolExecutor(1)
        self._running: tuple[Future[Any], Callable[[Any], object]] | None = None
        self._is_cancelled, self._state = False, ("", 0.0)
        self.hide()

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def start(self, work: Callable[[Progress], Any], then: Callable[[Any], object]) -> None:
        if self.is_busy:
            raise InputError("wait for the running work, or cancel it")
        self._is_cancelled, self._state = False, ("Starting", 0.0)
        self._running = self._pool.submit(work, self._report), then
        self.show()

    def cancel(self) -> None:
        self._is_cancelled = True

    def poll(self) -> None:
        """Call on the window's thread. Raises what the work raised."""
        if self._running is None:
            return
        task, share = self._state
        self._bar.setFormat("Cancelling" if self._is_cancelled else f"{task} %p%")
        self._bar.setValue(round(100 * share))
        future, then = self._running
        if future.done():
            self._running = None
            self.hide()
            then(future.result())

    def _report(self, task: str, done: float, total: float) -> None:
        if self._is_cancelled:
            raise CancelledError
        self._state = task, done / (total or 1)


class Gallery(QWidget):
    """A row of synapse examples above a row of background examples."""

    def __init__(self, go_to: Callable[[Origin], object], remove: Callable[[Origin], object]) -> None:
        super().__init__()
        self._actions = {"Show": go_to, "Remove": remove}
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self.cards: list[QWidget] = []

    def show_neighbours(self, neighbours: Sequence[Neighbour]) -> None:
        for card in self.cards:
            card.hide()
            card.deleteLater()
        self.cards, columns = [], {True: 0, False: 0}
        for neighbour in neighbours:
            is_synapse = neighbour.origin.is_synapse
            self.cards.append(self._card(neighbour))
            self._grid.addWidget(self.cards[-1], int(not is_synapse), columns[is_synapse])
            columns[is_synapse] += 1

    def _card(self, neighbour: Neighbour) -> QWidget:
        origin, side_px = neighbour.origin, len(neighbour.picture)
        grey = neighbour.picture.tobytes()
        image = QImage(grey, side_px, side_px, side_px, QImage.Format.Format_Grayscale8)
        picture = QLabel()
        pixmap = QPixmap.fromImage(image.copy())
        picture.setPixmap(pixmap.scaledToWidth(PICTURE_SIDE_PX, Qt.TransformationMode.SmoothTransformation))
        kind, colour = ("synapse", "red") if origin.is_synapse else ("background", "deepskyblue")
        picture.setStyleSheet(f"border: 2px solid {colour}; padding: 0")
        name = origin.image if len(origin.image) <= 18 else f"…{origin.image[-17:]}"
        caption = Text(
            f"{kind} {neighbour.distance:.2f}\n{name}\nz{origin.z} y{origin.y:.0f} x{origin.x:.0f}"
        )
        card = QWidget()
        card.setStyleSheet("font-size: 10px")
        layout = QGridLayout(card)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        layout.addWidget(picture, 0, 0, 1, 2, Qt.AlignmentFlag.AlignLeft)
        layout.addWidget(caption, 1, 0, 1, 2)
        for column, (text, action) in enumerate(self._actions.items()):
            layout.addWidget(button(text, partial(action, origin)), 2, column)
        return card
