"""Pixels to and from OpenGL without a stall: GL 3.3 core and later, and GLES 3.

Make and use these objects on the thread where their context is current. They make GL calls only
inside your calls, and leave the context's state as they found it. Close them before the context.
"""

from ._capture import Capture
from ._readback import Pixels, Readback
from ._timer import FrameTimer
from ._upload import Upload

__all__ = ["Capture", "FrameTimer", "Pixels", "Readback", "Upload"]
