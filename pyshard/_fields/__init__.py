"""A file for each kind of field. Pickles name these paths, so none may go."""

from pyshard._fields.array import Array as Array
from pyshard._fields.bytes import Bytes as Bytes
from pyshard._fields.bytes import UnpackedBytes as UnpackedBytes
from pyshard._fields.column import Column as Column
from pyshard._fields.field import Unset as Unset
from pyshard._fields.geometry import Geometry as Geometry
from pyshard._fields.image import Image as Image
from pyshard._fields.images import Images as Images
from pyshard._fields.index import Index as Index
from pyshard._fields.joined import Joined as Joined
from pyshard._fields.json import Json as Json
from pyshard._fields.key import Key as Key
from pyshard._fields.label import Label as Label
from pyshard._fields.mask import Mask as Mask
from pyshard._fields.seed import Seed as Seed
from pyshard._fields.size import Size as Size
from pyshard._fields.text import Text as Text
from pyshard._fields.valid import Valid as Valid
