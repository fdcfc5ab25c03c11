"""The image datasets, and the two ways to batch them: on the device, or streamed from files."""

from sparsetrain.moved_modules import forwarding_to

# The first release had the decoding functions in a module of this name.
__getattr__ = forwarding_to("data.images.decoding")
