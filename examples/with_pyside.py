"""PySide6: the frame marks go inside paintGL. Qt draws into a framebuffer of its own, which
Capture finds because it is the one that is bound.
"""

import time

from demo import SIZE, Painter, edge_finder
from PySide6.QtGui import QSurfaceFormat
from PySide6.QtOpenGLWidgets import QOpenGLWidget
from PySide6.QtWidgets import QApplication

import asyncinfer
from asyncinfer.gl import Capture, Upload


class View(QOpenGLWidget):
    def initializeGL(self):
        self.painter, self.stream = Painter(), runtime.stream()
        self.capture = Capture(self.stream, fit="stretch", scale=1 / 255)
        self.upload = Upload(self.stream)
        self.frameSwapped.connect(self.update)

    def paintGL(self):
        with runtime.frame():
            self.painter.gl.enable(self.painter.gl.BLEND)  # Qt resets it.
            self.painter.draw_scene(time.perf_counter() % 3600)
            self.capture.request(size=(self.size() * self.devicePixelRatio()).toTuple())
            if job := self.stream.poll():
                self.upload.write(job)
            self.upload.poll()
            self.painter.draw_overlay(self.upload.texture)

    def closeEvent(self, event):
        self.makeCurrent()
        self.capture.close()
        self.upload.close()


wanted = QSurfaceFormat()
wanted.setVersion(3, 3)
wanted.setProfile(QSurfaceFormat.CoreProfile)
QSurfaceFormat.setDefaultFormat(wanted)
application = QApplication()
with asyncinfer.Runtime(edge_finder()) as runtime:
    view = View()
    view.resize(*SIZE)
    view.show()
    application.exec()
