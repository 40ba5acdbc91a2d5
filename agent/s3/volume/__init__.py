"""What a PV or an inline volume asks for, checked and written one way."""

from agent.s3.volume.parse import parse_volume
from agent.s3.volume.types import Authentication, Volume

__all__ = ["Authentication", "Volume", "parse_volume"]
