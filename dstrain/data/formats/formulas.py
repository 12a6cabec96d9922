"""Find a workbook's formulas that were saved without a result, which calamine gives as empty cells."""

import re
import zipfile
from contextlib import suppress
from typing import IO

from dstrain.data.formats.number_formats import member_of

# A result that is an empty text has the type "str".
_UNCALCULATED = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^<>]* t="str")[^<>]*><f\b[^<>]*(?:/>|>[^<>]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def uncalculated_cells(stream: IO[bytes], sheet: str) -> list[str]:
    """Return the addresses of a zipped workbook's formulas that have no result, if it is .xlsx."""
    with zipfile.ZipFile(stream) as archive, suppress(KeyError):
        return list(map(bytes.decode, _UNCALCULATED.findall(archive.read(member_of(archive, sheet)))))
    return []
