"""Decides which file extensions are images, including the formats that Pillow's plugins add.

Pillow's registry is read at each call, because a plugin may be imported at any time. The command
line uses this module too, so it must not import torch.
"""

import contextlib
import importlib
import os
import pickle
import re
from typing import Any, NamedTuple

_FIRST_FORMATS = (
    *("jpg", "jpeg", "png", "webp", "jfif", "jpe", "gif", "bmp", "tif", "tiff"),
    *("avif", "jp2", "ppm", "pgm", "pbm", "pnm"),
)
_NO_FORMAT = "img", "image"
# As a field's source, this tuple means "any image". Pickled fields hold it, so it must not change.
IMAGE_EXTENSIONS = (*_FIRST_FORMATS, *_NO_FORMAT)


class _Plugin(NamedTuple):
    title: str
    extensions: tuple[str, ...]
    signature: bytes  # A regular expression for the start of a file.
    package: str
    module: str


# These formats count as images even without their plugin, so that their files cause an error.
_KNOWN_PLUGINS = {
    "JXL": _Plugin(
        "JPEG XL", ("jxl",), rb"\xff\x0a|\0\0\0\x0cJXL ", "pillow-jxl-plugin", "pillow_jxl"
    ),
    "AVIF": _Plugin(
        "AVIF", ("avif",), rb".{4}ftyp.{0,24}avi[fs]", "pillow-avif-plugin", "pillow_avif"
    ),
    "HEIF": _Plugin(
        "HEIF",
        ("heic", "heif", "hif"),
        rb".{4}ftyp(?:he[iv][cxms]|m[is]f1)",
        "pillow-heif",
        "pillow_heif.HeifImagePlugin",
    ),
}
_PLUGIN_FOR_EXTENSION = {e: name for name, p in _KNOWN_PLUGINS.items() for e in p.extensions}
# Pillow itself also registers extensions such as h5, mpg and pdf, which rarely hold images.
FORMAT_EXTENSIONS = tuple(
    dict.fromkeys([*_FIRST_FORMATS, "apng", "j2k", "mpo", "qoi", "tga", *_PLUGIN_FOR_EXTENSION])
)


def pillow_formats() -> tuple[str, ...]:
    """Return the image formats that Pillow may open. EPS is left out, because it runs code."""
    import PIL.Image

    PIL.Image.init()
    return tuple(name for name in PIL.Image.ID if name != "EPS")


def _is_from_plugin(format_name: str) -> bool:
    import PIL.Image

    entry = PIL.Image.OPEN.get(format_name)
    return entry is not None and not getattr(entry[0], "__module__", "").startswith("PIL.")


def _is_plugin_extension(extension: str) -> bool:
    """Return True if a well-known plugin, or one that has been imported, reads this extension."""
    import PIL.Image

    name = PIL.Image.EXTENSION.get(f".{extension}", "")
    return extension in _PLUGIN_FOR_EXTENSION or _is_from_plugin(name)


def is_format_extension(extension: str) -> bool:
    """Return True if the extension names an image format, as "png" does and "img" does not."""
    return extension in FORMAT_EXTENSIONS or _is_plugin_extension(extension)


def is_image_extension(extension: str) -> bool:
    return extension in _NO_FORMAT or is_format_extension(extension)


def has_image_format(file_name: str) -> bool:
    return is_format_extension(os.path.splitext(file_name)[1][1:].lower())


def image_extensions() -> tuple[str, ...]:
    """Return all image extensions, in the order in which a field prefers them."""
    import PIL.Image

    registered = filter(_is_plugin_extension, sorted(name[1:] for name in PIL.Image.EXTENSION))
    return tuple(dict.fromkeys([*IMAGE_EXTENSIONS, *FORMAT_EXTENSIONS, *registered]))


def _advice(name: str | None) -> str | None:
    if name is None or name in pillow_formats():
        return None
    plugin = _KNOWN_PLUGINS[name]
    return (
        f"Pillow needs a plugin for {plugin.title}. Run `pip install {plugin.package}`, and add "
        f"`import {plugin.module}` to your program, or `--plugin {plugin.module}` to a pyshard "
        "command"
    )


def advice_for_extension(extension: str) -> str | None:
    """Say how to load the plugin for an extension, or return None if no known one is missing."""
    return _advice(_PLUGIN_FOR_EXTENSION.get(extension))


def advice_for_file(data: bytes) -> str | None:
    """Say how to load the plugin for a file's format, or return None if no known one is missing."""
    found = (n for n, plugin in _KNOWN_PLUGINS.items() if re.match(plugin.signature, data, re.S))
    return _advice(next(found, None))


def describe_unidentified(data: bytes) -> str:
    """Return the error message for a file that Pillow does not recognise."""
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return (
            "the file is a TIFF that Pillow cannot open. It may have many bands or several "
            "channels of floats, or be damaged. Decode such files with another library, as in "
            'pyshard.Bytes("tif", transform=lambda data: tifffile.imread(io.BytesIO(data)))'
        )
    return advice_for_file(data) or (
        f"the file is not an image in a known format; it starts {data[:24]!r}. If Pillow reads "
        "this format with a plugin, import that plugin"
    )


class PluginCarrier:
    """An attribute that takes Pillow's plugins along when its owner is pickled.

    A spawned worker does not run the program's main block, where the plugins may be imported.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        import PIL.Image

        plugins = []
        for name in filter(_is_from_plugin, list(PIL.Image.OPEN)):
            factory, accept = PIL.Image.OPEN[name]
            extensions = [each for each, owner in PIL.Image.EXTENSION.items() if owner == name]
            module = getattr(factory, "__module__", "")
            plugins.append((name, module, _pickled(factory), _pickled(accept), extensions))
        return _load_plugins, (plugins,)


def _pickled(function: Any) -> bytes:
    try:
        return pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):  # As for lambdas and local classes.
        return pickle.dumps(None)


def _load_plugins(plugins: list[tuple[str, str, bytes, bytes, list[str]]]) -> PluginCarrier:
    import PIL.Image

    for name, module, factory, accept, extensions in plugins:
        # A plugin that is not installed here matters only if a file needs it, which then raises.
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            importlib.import_module(module)
            if not _is_from_plugin(name) and (opener := pickle.loads(factory)):
                PIL.Image.register_open(name, opener, pickle.loads(accept))
                PIL.Image.register_extensions(name, extensions)
    return PluginCarrier()
