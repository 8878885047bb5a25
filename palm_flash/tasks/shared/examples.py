# FORWARD
from palm_flash.data.examples import Example, demonstrations, encode, encode_prompt, reward_layout, shown, stretches  # noqa: F401
from palm_flash.data.order import Buckets  # noqa: F401
from palm_flash.data.v1 import LAYOUT as RELEASED  # noqa: F401
