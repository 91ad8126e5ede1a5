"""The fields, which decide what a dataset takes from each sample.

Stored pickles find these classes in this package, so none of the names below may be removed.
"""

from pyshard._fields.array import Array as Array
from pyshard._fields.audio import Audio as Audio
from pyshard._fields.boxes import Boxes as Boxes
from pyshard._fields.column import Column as Column
from pyshard._fields.field import Unset as Unset
from pyshard._fields.image import Image as Image
from pyshard._fields.image_info import Geometry as Geometry
from pyshard._fields.image_info import Size as Size
from pyshard._fields.images import Images as Images
from pyshard._fields.joined import Joined as Joined
from pyshard._fields.json import Json as Json
from pyshard._fields.mask import Mask as Mask
from pyshard._fields.media import Duration as Duration
from pyshard._fields.sample_info import Index as Index
from pyshard._fields.sample_info import Key as Key
from pyshard._fields.sample_info import Seed as Seed
from pyshard._fields.sample_info import Valid as Valid
from pyshard._fields.value import Bytes as Bytes
from pyshard._fields.value import Label as Label
from pyshard._fields.value import Text as Text
from pyshard._fields.value import UnpackedBytes as UnpackedBytes
from pyshard._fields.video import Video as Video
