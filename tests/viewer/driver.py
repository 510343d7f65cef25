"""Works the real window with a mouse and a keyboard, as a user does."""

import time

import numpy as np
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication

LEFT, RIGHT = Qt.MouseButton.LeftButton, Qt.MouseButton.RightButton


class User:
    def __init__(self, panel, size=(1300, 900)):
        self.panel, self.viewer, self.review = panel, panel.viewer, panel.review
        self.window = panel.window()
        self.window.resize(*size)
        self.window.activateWindow()
        QTest.qWaitForWindowActive(self.window)
        self.canvas = self.viewer.window._qt_viewer.canvas.native
        self.wait()
        self.viewer.reset_view()

    def on_screen(self, y, x):
        """From the camera alone, so that the panel's own conversion is checked."""
        camera = self.panel.canvas.camera
        offset = (
            np.array([y, x]) * self.panel.canvas.pyramid.image.pixel_size_nm - camera.center[1:]
        ) * camera.zoom
        return QPoint(round(self.canvas.width() / 2 + offset[1]), round(self.canvas.height() / 2 + offset[0]))

    def click(self, y, x, mouse_button=LEFT):
        QTest.mouseClick(self.canvas, mouse_button, pos=self.on_screen(y, x))

    def drag(self, start, stop):
        start, stop = self.on_screen(*start), self.on_screen(*stop)
        QTest.mousePress(self.canvas, LEFT, pos=start)
        for point in ((start + stop) / 2, stop):
            QTest.qWait(30)
            QTest.mouseMove(self.canvas, point)
        QTest.qWait(30)
        QTest.mouseRelease(self.canvas, LEFT, pos=stop)

    def press(self, name):
        (self.panel.buttons | self.panel.tools)[name].click()

    def key(self, letter):
        QTest.keyClick(self.canvas, letter)
        QApplication.processEvents()

    def wait(self):
        """Until the work in the background is done."""
        deadline = time.monotonic() + 600
        QApplication.processEvents()
        while self.panel.background.is_busy:
            assert time.monotonic() < deadline
            time.sleep(0.02)
            QApplication.processEvents()

    def drawn(self, name):
        return self.viewer.layers[name].data
