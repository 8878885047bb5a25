# FORWARD
from palm_flash.training.user_code import NAME, find, palm_class  # noqa: F401
