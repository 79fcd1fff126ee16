"""A Pillow plugin for the primary image of a HEIC file (ISO/IEC 23008-12), decoded by PyAV.

PyAV gives each tile of a photo as a stream, but not how the tiles are arranged, cropped and
rotated. That is read from the file's `meta` box here.
"""

import io
import struct
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageFile

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_ROTATIONS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)
_MIRRORS = (Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT)
_COLOR_SPACES = {1: "ITU709", 5: "ITU601", 6: "ITU601", 9: "BT2020"}  # By H.273 matrix code.

_Box = tuple[bytes, bytes]  # Its type and its payload.


class HeicImageFile(ImageFile.ImageFile):
    """A HEIC image, upright. Its pixels are decoded when they are first needed."""

    format = "HEIC"
    format_description = "HEIF with HEVC"

    def _open(self) -> None:
        assert self.fp is not None
        self._data = self.fp.read()
        meta = dict(_read_boxes(dict(_read_boxes(self._data))[b"meta"][4:]))
        item_id = int.from_bytes(meta[b"pitm"][4:])
        self._tile_ids = _read_tile_ids(meta.get(b"iref", b""), item_id) or [item_id]
        self._properties = _read_properties(meta[b"iprp"], item_id)
        self._tile_properties = _read_properties(meta[b"iprp"], self._tile_ids[0])
        self._coded_size = struct.unpack(">4xII", dict(self._properties)[b"ispe"])
        width, height = self._coded_size
        for box_type, payload in self._properties:
            if box_type == b"clap":
                left, top, right, bottom = _get_crop(payload, width, height)
                width, height = right - left, bottom - top
            elif box_type == b"irot" and payload[0] & 1:
                width, height = height, width
        self._size = (width, height)
        self._mode = "RGB"

    def load(self) -> Any:
        """Decode the pixels, if that has not been done."""
        if self._data:
            image = self._decode_tiles()
            for box_type, payload in self._properties:  # They apply in the order listed.
                if box_type == b"clap":
                    image = image.crop(_get_crop(payload, *image.size))
                elif box_type == b"irot" and payload[0] & 3:
                    image = image.transpose(_ROTATIONS[(payload[0] & 3) - 1])
                elif box_type == b"imir":
                    image = image.transpose(_MIRRORS[payload[0] & 1])
            self.im = image.im
            self._data = b""
        return Image.Image.load(self)

    def _decode_tiles(self) -> Image.Image:
        import av

        Image._decompression_bomb_check(self._coded_size)
        colors: dict[str, Any] = {"interpolation": "BILINEAR"}
        for box_type, payload in self._tile_properties + self._properties:
            if box_type == b"colr" and payload.startswith(b"nclx"):
                matrix, flags = struct.unpack_from(">HB", payload, 8)
                colors["src_colorspace"] = _COLOR_SPACES.get(matrix)
                colors["src_color_range"] = "JPEG" if flags & 128 else "MPEG"
        image = Image.new("RGB", self._coded_size)
        pending = {tile_id: index for index, tile_id in enumerate(self._tile_ids)}
        try:
            with av.open(io.BytesIO(self._data), "r", "mov") as file:
                packet: Any
                for packet in file.demux([s for s in file.streams.video if s.id in pending]):
                    for frame in packet.decode() if packet.stream.id in pending else ():
                        tile = frame.to_image(**colors)
                        column_count = -(-image.width // tile.width)
                        if column_count * -(-image.height // tile.height) != len(self._tile_ids):
                            raise OSError("its layers are not a grid of tiles")
                        row, column = divmod(pending.pop(packet.stream.id, 0), column_count)
                        image.paste(tile, (column * tile.width, row * tile.height))
        except av.FFmpegError as error:
            raise OSError(error.strerror) from None
        if pending:
            raise OSError(f"{len(pending)} of its {len(self._tile_ids)} tiles cannot be decoded")
        return image


def _read_boxes(data: bytes) -> Iterator[_Box]:
    start = 0
    while start + 8 <= len(data):
        size, box_type = struct.unpack_from(">I4s", data, start)
        header_size = 16 if size == 1 else 8
        size = int.from_bytes(data[start + 8 : start + 16]) if size == 1 else size
        end = start + size if size >= header_size else len(data)
        yield box_type, data[start + header_size : end]
        start = end


def _read_tile_ids(references: bytes, item_id: int) -> list[int]:
    """Return the items that a grid is derived from, row by row, from an `iref` payload."""
    code = "I" if any(references[:1]) else "H"
    for box_type, payload in _read_boxes(references[4:]):
        source_id, count = struct.unpack_from(f">{code}H", payload)
        if box_type == b"dimg" and source_id == item_id:
            return list(struct.unpack_from(f">{code}H{count}{code}", payload)[2:])
    return []


def _read_properties(payload: bytes, item_id: int) -> list[_Box]:
    """Return an item's properties, in order, from an `iprp` payload."""
    boxes = dict(_read_boxes(payload))
    properties = list(_read_boxes(boxes[b"ipco"]))
    table = io.BytesIO(boxes[b"ipma"])
    version, flags = struct.unpack(">B2xB4x", table.read(8))
    index_size, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
    while header := table.read(5 if version else 3):
        indices = [int.from_bytes(table.read(index_size)) & index_mask for _ in range(header[-1])]
        if int.from_bytes(header[:-1]) == item_id:
            return [properties[index - 1] for index in indices if index]
    return []


def _get_crop(payload: bytes, width: int, height: int) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of a `clap` box, which gives a size and an offset."""
    values = struct.unpack(">8i", payload)
    crop_width, crop_height, x, y = (values[i] / (values[i + 1] or 1) for i in range(0, 8, 2))
    left = int(x + (width - crop_width) / 2)
    top = int(y + (height - crop_height) / 2)
    return left, top, left + round(crop_width), top + round(crop_height)


def register_heic_plugin() -> None:
    """Let `Image.open(file, formats=["HEIC"])` read HEIC."""
    Image.register_open("HEIC", HeicImageFile, lambda prefix: prefix[8:12] in _BRANDS)
