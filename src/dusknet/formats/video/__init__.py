"""Reading video files, cameras and streams, and writing video files, frame by frame in RGB.

PyAV is slow to import, so the modules that need it load when a video is first opened.
"""

from dusknet.formats.video.reader import VideoFrame, VideoReader
from dusknet.formats.video.sources import hide_password, is_url, is_video
from dusknet.formats.video.writer import VideoWriter

__all__ = ["VideoFrame", "VideoReader", "VideoWriter", "hide_password", "is_url", "is_video"]
