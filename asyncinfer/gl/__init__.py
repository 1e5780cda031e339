"""Move pixels to and from OpenGL without stalling the render thread.

`Capture` feeds rendered frames to a model, `Readback` reads pixels into arrays, `Upload` writes
images to a texture, and `FrameTimer` tells the scheduler when the GPU finishes each frame. They
need OpenGL 3.3 core or later, or OpenGL ES 3.

Make and use these objects on the thread where their context is current. They make GL calls only
inside your calls, and leave the context's state as they found it. Close them before you destroy the
context.
"""

from ._capture import Capture
from ._readback import Pixels, Readback
from ._timer import FrameTimer
from ._upload import Upload

__all__ = ["Capture", "FrameTimer", "Pixels", "Readback", "Upload"]
