"""Scene graphs of video files and live sources. Modules that need PyAV are imported lazily."""

from relscene.video.frames import Frame, Span
from relscene.video.live import predict_stream
from relscene.video.prediction import predict_video

__all__ = ["Frame", "Span", "predict_stream", "predict_video"]
