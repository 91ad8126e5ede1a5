"""A Pillow plugin for a made-up grey format. As with pillow-heif, a call registers it."""

import PIL.Image
import PIL.ImageFile


class TinyFile(PIL.ImageFile.ImageFile):
    format = "TINY"

    def _open(self):
        self._size, self._mode = tuple(self.fp.read(6)[4:]), "L"
        self.tile = [("raw", (0, 0, *self.size), 6, ("L", 0, 1))]


def accept(prefix):
    return prefix.startswith(b"TINY")


def encode(image):
    return b"TINY" + bytes(image.size) + image.tobytes()


def register():
    PIL.Image.register_open("TINY", TinyFile, accept)
    PIL.Image.register_save("TINY", lambda image, file, _: file.write(encode(image)))
    PIL.Image.register_extension("TINY", ".tiny")
