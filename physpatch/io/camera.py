"""Photo capture from a live camera, controlled from the terminal without a window."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

import cv2
from PIL import Image
from rich.live import Live
from rich.text import Text

from physpatch.errors import UserError, format_option
from physpatch.progress import stderr_console

STATUS_INTERVAL_S = 0.4
QUIT_COMMAND = "q"
KEY_HELP = "Press Enter to take a photo, or q and Enter to finish."


def iter_camera_frames(camera_index: int) -> Iterator[Image.Image]:
    """Yield RGB frames from the OpenCV device `camera_index` until its stream ends."""
    stream = cv2.VideoCapture(camera_index)
    try:
        if not stream.grab():
            raise UserError(
                f"Camera {camera_index} returned no frames.\nCheck its connection and this "
                f"terminal's camera permission, or try another index for {format_option('camera')}."
            )
        while (frame := stream.read()[1]) is not None:
            yield Image.fromarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
    finally:
        stream.release()


def capture_photos(
    camera_index: int, interval_s: float | None, describe_frame: Callable[[Image.Image], str]
) -> Iterator[Image.Image]:
    """Yield a photo for each press of Enter, until "q", Ctrl-C or the end of the stream.

    Args:
        camera_index: The OpenCV device index.
        interval_s: Also yield a photo when this time has passed since the previous one.
        describe_frame: Returns the status text that the terminal shows for the current frame.
    """
    lines: SimpleQueue[str] = SimpleQueue()
    quit_at_eof = interval_s is None  # Without a timer or stdin, nothing could trigger a photo.
    threading.Thread(target=_read_input_lines, args=(lines, quit_at_eof), daemon=True).start()
    last_status_time = 0.0
    last_photo_time = None
    with suppress(KeyboardInterrupt), Live(console=stderr_console, transient=True) as status:
        for frame in iter_camera_frames(camera_index):
            now = time.monotonic()
            if last_photo_time is None:  # The timer starts at the first frame.
                last_photo_time = now
            line = None if lines.empty() else lines.get()
            if line == QUIT_COMMAND:
                return
            is_timer_due = interval_s is not None and now - last_photo_time >= interval_s
            if line is not None or is_timer_due:
                last_photo_time = now
                yield frame
            elif now - last_status_time >= STATUS_INTERVAL_S:
                status.update(Text(f"Current frame: {describe_frame(frame)}\n{KEY_HELP}"))
                last_status_time = time.monotonic()


def _read_input_lines(lines: SimpleQueue[str], quit_at_eof: bool) -> None:
    """Put each line of stdin into `lines`, stripped and in lower case."""
    # The stream is unbuffered, because a daemon thread that blocks while it holds a buffer's lock
    # aborts the interpreter at shutdown.
    with suppress(OSError), open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        for line in stdin:
            lines.put(line.decode(errors="replace").strip().lower())
    if quit_at_eof:
        lines.put(QUIT_COMMAND)
