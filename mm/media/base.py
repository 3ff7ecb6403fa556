"""A video or image on disk: how it is addressed, what is known of it, and how it is framed."""

import io
import math
import stat
from pathlib import Path
from typing import IO, Any, NamedTuple

from mm.common.errors import UserError, first_line
from mm.common.terminal import printable
from mm.media.span import WHOLE, Span

_VIDEOS = (
    ".mp4 .m4v .mov .qt .mkv .webm .avi .divx .gif .mpg .mpeg .m2v .vob .tod .dv .ts .mts .m2t "
    ".m2ts .flv .f4v .wmv .asf .ogv .3gp .3g2 .mxf .rm .rmvb .y4m .ivf"
)
_IMAGES = ".png .apng .jpg .jpeg .jpe .jfif .webp .bmp .tif .tiff .avif .heic .heif"
VIDEO_SUFFIXES, IMAGE_SUFFIXES = frozenset(_VIDEOS.split()), frozenset(_IMAGES.split())
MAX_SOURCE_PIXELS = 1 << 27  # a 16K frame, or a 130-megapixel photo
MAX_ASPECT = 32
ABSENT = "the file does not exist"
TIME_SLACK = 0.002  # Matroska rounds timestamps to milliseconds


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def is_media(name: str) -> bool:
    suffix = suffix_of(name)
    return suffix in VIDEO_SUFFIXES or suffix in IMAGE_SUFFIXES


class ClipError(UserError):
    """One clip cannot be used; the others may be fine."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return printable(f"{self.name}: {self.reason}.")


class Media(NamedTuple):
    """A span of a file, of one member of a tar file, or of a folder of frames."""

    path: str  # In a dataset it has forward slashes on every system. A folder's ends in one.
    member: str = ""
    offset: int = 0
    size: int = 0
    span: Span = WHOLE
    rate: float = 0.0  # frames a second, of a folder
    # These say how a control or a mask lines up with its clip.
    clock: "Media | None" = None  # the file at whose frames' times its own frames are shown
    stretch: float = 1.0  # by which it is widened, since a tool rounded its size
    white_is_kept: bool = False  # of an inpainting mask, which is otherwise white where generated

    @property
    def file(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path.removesuffix("/")

    @property
    def name(self) -> str:
        return f"{self.file}{self.span}"

    @property
    def whole(self) -> "Media":
        return Media(self.path, self.member, self.offset, self.size, WHOLE, self.rate)

    @property
    def is_folder(self) -> bool:
        return self.path.endswith("/")

    @property
    def is_image(self) -> bool:
        return not self.is_folder and suffix_of(self.file) in IMAGE_SUFFIXES

    def open(self) -> IO[bytes]:
        """Decoders get a file object, so no name is ever taken for a URL or a pattern."""
        try:
            status = Path(self.path).stat()
            if not stat.S_ISREG(status.st_mode):
                raise ClipError(self.name, "it is not a regular file")
            size = self.size if self.member else status.st_size
            if size == 0:
                raise ClipError(self.name, "the file is empty")
            return io.BufferedReader(_Bytes(self.path, self.offset, size))
        except FileNotFoundError:
            raise ClipError(self.name, ABSENT) from None
        except OSError as error:
            raise ClipError(self.name, f"it cannot be opened ({first_line(error)})") from None


class _Bytes(io.RawIOBase):
    """A read-only window on a file."""

    _file: io.FileIO | None = None

    def __init__(self, path: str, offset: int, size: int) -> None:
        self._file = io.FileIO(path)
        self._offset, self._size, self._position = offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if not (count and self._file):
            return 0
        self._file.seek(self._offset + self._position)
        data = self._file.read(count)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


class Facts(NamedTuple):
    """A clip's size and length as displayed: after rotation, and in square pixels."""

    height: int
    width: int
    seconds: float  # zero for a still image
    start: float = 0.0  # in its file
    file_seconds: float = 0.0  # zero where it is not known
    # Above 0 for a kind of file whose decoding was corrected, so that its latents are made again.
    revision: int = 0


class Framing(NamedTuple):
    """Which part of a source becomes a sample."""

    frames: int
    height: int
    width: int
    fps: float
    start: float = 0.0  # seconds after the start of its span
    crop: float = 0.5  # along the side that overhangs: 0 is top or left, 1 is bottom or right
    stretch: float = 1.0  # by which the source is widened first

    def cover(self, height: float, width: float) -> tuple[int, int]:
        """The smallest size with the source's proportions that covers the sample."""
        width *= self.stretch
        scale = max(self.height / height, self.width / width)
        return max(self.height, round(height * scale)), max(self.width, round(width * scale))

    def window(self, height: int, width: int) -> tuple[slice, slice]:
        """The sample's rows and columns in a picture that covers it."""
        top = int((height - self.height) * self.crop)
        left = int((width - self.width) * self.crop)
        return slice(top, top + self.height), slice(left, left + self.width)


def check_source_size(name: str, height: float, width: float) -> None:
    size = f"{width:.0f}x{height:.0f}"
    if height * width > MAX_SOURCE_PIXELS:
        raise ClipError(name, f"{size} is above the limit of {MAX_SOURCE_PIXELS:,} pixels a frame")
    if max(height, width) > MAX_ASPECT * min(height, width):
        raise ClipError(name, f"{size} is narrower than the limit of 1:{MAX_ASPECT}")


def too_short(seconds: float, frames: int, fps: float) -> str:
    have = max(1, math.ceil((seconds - TIME_SLACK) * fps))
    return f"too short: {seconds:.2f} s gives {have} of the {frames} frames needed at {fps:g} fps"
