"""The base of objects that a server keeps by the thousand, one or more for each M that it meets.

Python makes a full garbage collection whenever the objects that it tracks have grown by a quarter.
With PyTorch loaded, that stops the process for 0.1 to 0.2 s. These objects are not tracked, and nor
is a tuple of them, so they never bring that on. They must not be part of a cycle of references.
"""

from msgspec import Struct


class Untracked(Struct, gc=False, eq=False):
    pass
