# FORWARD
from palm_flash.data.records.shapes import Record, shared_length  # noqa: F401
