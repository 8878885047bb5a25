# FORWARD
from palm_flash.data.records.columns import ANSWERS, field_name, flag, parse_columns  # noqa: F401
