"""Reads one workbook, PDF, Word document or picture, in a process of its own.

The libraries for these formats can crash or take all memory on a bad file, and PDFium is not safe
in threads. The file's bytes arrive on standard input, and the answer leaves on standard output. A
refusal ends the process with the code `REFUSED`, and its cause is the last line of standard error.
This file imports nothing from its own package, so that it starts quickly.
"""

import contextlib
import datetime
import decimal
import io
import json
import os
import posixpath
import re
import sys
import threading
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

REFUSED, NO_LIBRARY = 3, 4
MAX_MEMORY = 2 * 2**30
MAX_SECONDS = 120
_MAX_UNPACKED = 2**30
_MAX_CELLS = 30_000_000  # of one sheet, with the empty ones between
_MAX_SIDE = 2_000  # pixels; vendors refuse or shrink larger pictures
_MAX_PICTURE_BYTES = 3 * 2**20
_UNCALCULATED = "#UNCALCULATED"
_ENCRYPTED = "it is encrypted. Ask for a copy that has no password"
_OTHER_FORMAT = "In this format, 15% is 0.15, and a formula with no result is empty or 0."
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"

Cell = tuple[int, int]  # row and column, from 0


class Refusal(Exception):
    """Says why the file cannot be read, and what to do."""


def _check_package(raw: bytes) -> None:
    """Refuse an Office file that is encrypted, or that unpacks to far more than its size."""
    if raw.startswith(b"\xd0\xcf\x11\xe0") and "EncryptedPackage".encode("utf-16-le") in raw:
        raise Refusal(_ENCRYPTED)
    if raw.startswith(b"PK"):
        members = zipfile.ZipFile(io.BytesIO(raw)).infolist()
        if sum(member.file_size for member in members) > _MAX_UNPACKED:
            raise Refusal(f"it unpacks to over {_MAX_UNPACKED >> 30} GiB. Ask for a smaller part")


# Workbooks


def _workbook(raw: bytes) -> Iterator[str]:
    """JSON lines: for each sheet an object that describes it, and then `[number, cells]` rows."""
    import python_calamine as calamine

    _check_package(raw)
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(raw))
    except calamine.PasswordError:
        raise Refusal(_ENCRYPTED) from None
    package = zipfile.ZipFile(io.BytesIO(raw)) if raw.startswith(b"PK") else None
    xlsx = _Xlsx(package) if package and "xl/workbook.xml" in package.namelist() else None
    for about in book.sheets_metadata:
        if about.typ != calamine.SheetTypeEnum.WorkSheet:
            continue
        details = xlsx.details(about.name) if xlsx else _Details()
        if not xlsx:
            details.notes.append(_OTHER_FORMAT)
        if about.visible != calamine.SheetVisibleEnum.Visible:
            details.notes.append("This sheet is hidden.")
        sheet = book.get_sheet_by_name(about.name)
        rows = sheet.to_python(skip_empty_area=False)
        for (row, column), text in details.texts.items():
            rows += [[] for _ in range(row + 1 - len(rows))]
            rows[row] += [""] * (column + 1 - len(rows[row]))
            rows[row][column] = text
        width = max(map(len, rows), default=0)
        numbers = ((n, v) for r in rows for n, v in enumerate(r) if isinstance(v, float))
        kinds = {(n, value % 1 != 0, abs(value) >= 1e15) for n, value in numbers}
        if any(is_long for *_, is_long in kinds):
            details.notes.append("Numbers of over 15 digits may have lost their last digits.")
        description = {
            "name": about.name,
            "notes": details.notes,
            "merged": sorted(sheet.merged_cell_ranges or ()),
            "percentages": sorted(details.percentages),
            "fractions": sorted({n for n, has_fraction, _ in kinds if has_fraction}),
        }
        yield json.dumps(description)
        for number, values in enumerate(rows, 1):
            if any(cells := list(map(_written, values))):
                yield json.dumps([number, cells + [""] * (width - len(cells))])


def _written(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\0", "").replace("\xa0", " ").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):  # Excel itself keeps 15 digits
        return _whole(value) if value.is_integer() and abs(value) < 1e21 else f"{value:.15g}"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _whole(value: float) -> str:
    return str(int(value if abs(value) < 2**53 else decimal.Decimal(f"{value:.15g}")))


class _Details:
    """What calamine does not tell about a sheet."""

    def __init__(self) -> None:
        self.texts: dict[Cell, str] = {}  # these replace calamine's values
        self.percentages: set[int] = set()  # columns
        self.notes: list[str] = []


class _Xlsx:
    """Finds errors, formulas with no value, padded codes, percentages and hidden rows."""

    def __init__(self, package: zipfile.ZipFile) -> None:
        self._package = package
        book, links = self._tree("xl/workbook.xml"), self._tree("xl/_rels/workbook.xml.rels")
        parts = {
            link.get("Id"): posixpath.normpath(posixpath.join("/xl", link.get("Target", "")))[1:]
            for link in links
        }
        self._sheets = {
            sheet.get("name"): next(parts[v] for k, v in sheet.items() if k.endswith("}id"))
            for sheet in book.iterfind(".//{*}sheet")
        }
        asked = (settings.get("fullCalcOnLoad") for settings in book.iterfind("{*}calcPr"))
        self._awaits_calculation = next(asked, "") in ("1", "true")
        self._formats: dict[str | None, str] = {}  # by the number of a style
        if "xl/styles.xml" in package.namelist():
            styles = self._tree("xl/styles.xml")
            codes: dict[str | None, str] = {"9": "0%", "10": "0.00%"}
            for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
                code = re.sub(r'"[^"]*"|[\\_*].|\[.*?]', " ", custom.get("formatCode", ""))
                codes[custom.get("numFmtId")] = code.partition(";")[0].strip()
            for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
                self._formats[str(number)] = codes.get(style.get("numFmtId"), "")

    def _tree(self, part: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._package.read(part))

    def details(self, name: str) -> _Details:
        found, hidden, row, last = _Details(), 0, -1, (0, 0)
        formulas: dict[Cell, str | None] = {}  # each with its stored value
        for _, element in ElementTree.iterparse(self._package.open(self._sheets[name])):
            if not element.tag.endswith("}row"):
                continue
            row, column, space = int(element.get("r", row + 2)) - 1, -1, element.tag[:-3]
            hidden += element.get("hidden") in ("1", "true") and any(map(len, element))
            for cell in element:
                column = _column_of(cell.attrib["r"]) if "r" in cell.attrib else column + 1
                if not len(cell):
                    continue
                last = row, max(last[1], column)
                value, kind = cell.findtext(f"{space}v"), cell.get("t", "n")
                if cell.find(f"{space}f") is not None:
                    formulas[row, column] = value if value or kind == "str" else None
                code = self._formats.get(cell.get("s"), "") if value and kind == "n" else ""
                if value and kind == "e":
                    found.texts[row, column] = value
                elif "%" in code:
                    found.percentages.add(column)
                elif value and len(code) > 1 and not code.strip("0") and value.isdigit():
                    found.texts[row, column] = value.zfill(len(code))
            element.clear()
        if (last[0] + 1) * (last[1] + 1) > _MAX_CELLS:
            raise Refusal(
                f"the sheet {name} spans over {_MAX_CELLS:,} cells. Save its table as CSV"
            )
        # Some programs store 0 for every formula, and ask the spreadsheet to calculate on opening.
        zeros = self._awaits_calculation and set(formulas.values()) <= {"0", None}
        if unknown := [cell for cell, value in formulas.items() if value is None or zeros]:
            found.texts |= dict.fromkeys(unknown, _UNCALCULATED)
            found.notes.append(
                f"Formulas that were never calculated ({len(unknown)}) have no value. Work them "
                "out from the other columns, or ask the user to open and save the file in Excel."
            )
        if hidden:
            found.notes.append(f"Hidden or filtered rows ({hidden}) are included.")
        return found


def _column_of(reference: str) -> int:
    number = 0
    for letter in reference.rstrip("0123456789"):
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1


# PDF, Word and pictures


def _open_pdf(raw: bytes) -> Any:
    import pypdfium2

    try:
        return pypdfium2.PdfDocument(raw)
    except pypdfium2.PdfiumError as error:
        if re.search("password|security", str(error)):
            raise Refusal(_ENCRYPTED) from None
        raise


def _pdf(raw: bytes) -> Iterator[str]:
    document, has_text = _open_pdf(raw), False
    for number, page in enumerate(document, 1):
        text = page.get_textpage().get_text_bounded().strip()
        has_text |= bool(text)
        remark = "" if text else " has no text: it is scanned or blank"
        yield f"[Page {number} of {len(document)}{remark}]"
        yield from [text.replace("\x02", "-\n")] if text else ()  # a hyphen that ends a line
        page.close()
    if not has_text:
        raise Refusal("it has no text, so it is scanned or blank. No text is read from pictures")


def _word(raw: bytes) -> Iterator[str]:
    import docx

    _check_package(raw)
    if not raw.startswith(b"PK"):
        raise Refusal("it is in Word's old format. Ask for it as .docx or PDF")
    document = docx.Document(io.BytesIO(raw))
    styles = {style.style_id: style.name or "" for style in document.styles}
    yield from _blocks(document.element.body, styles)
    for link in document.part.rels.values():
        kind = link.reltype.rpartition("/")[2]
        if kind in ("header", "footer", "footnotes", "endnotes", "comments"):
            lines = list(_blocks(ElementTree.fromstring(link.target_part.blob), styles))
            yield from [f"[{kind.title()}]", *lines] if lines else ()


def _blocks(parent: Any, styles: dict[str, str]) -> Iterator[str]:
    """Paragraphs and table rows, as Markdown. python-docx's own text lacks tracked insertions."""
    for child in parent:
        if child.tag == f"{_WORD}tr":
            cells = (" ".join(_blocks(cell, {})) for cell in child if cell.tag[-2:] != "Pr")
            yield f"| {' | '.join(cells)} |".replace("\n", " ")
        elif child.tag != f"{_WORD}p":
            yield from _blocks(child, styles)
        elif text := "".join(_runs(child)).strip():
            named = child.find(f"{_WORD}pPr/{_WORD}pStyle")
            style = "" if named is None else styles.get(named.get(f"{_WORD}val"), "")
            if heading := re.fullmatch(r"Title|Heading (\d)", style):
                yield f"{'#' * int(heading[1] or 1)} {text}"
            else:
                listed = child.find(f"{_WORD}pPr/{_WORD}numPr") is not None
                yield "- " * (listed or style.startswith("List")) + text


def _runs(parent: Any) -> Iterator[str]:
    marks = {"tab": "\t", "br": "\n", "p": "\n", "noBreakHyphen": "-", "drawing": "[Picture]"}
    for child in parent:
        name = str(child.tag).rpartition("}")[2]
        if name not in ("pPr", "del", "moveFrom", "Fallback"):  # the last repeats a text box
            yield child.text or "" if name == "t" else marks.get(name, "")
            yield from _runs(child)


def _picture(raw: bytes, page: int) -> bytes:
    """The picture, or a page of a PDF, in a form and size that vendors take."""
    from PIL import Image, ImageOps

    if page:
        if not 0 < page <= len(document := _open_pdf(raw)):
            raise Refusal(f"it has pages 1 to {len(document)}. Choose one of them")
        scale = 0.8 * _MAX_SIDE / max(document[page - 1].get_size())
        picture = document[page - 1].render(scale=scale).to_pil()
    else:
        picture = Image.open(io.BytesIO(raw), formats=["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
        picture.load()
        small = max(picture.size) <= _MAX_SIDE and len(raw) <= _MAX_PICTURE_BYTES
        if small and picture.format not in ("BMP", "TIFF"):
            return raw
    picture = ImageOps.exif_transpose(picture).convert("RGBA")
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    on_white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    on_white.convert("RGB").save(saved := io.BytesIO(), "JPEG", quality=85)
    return saved.getvalue()


def _main(kind: str, page: str) -> int:
    watchdog = threading.Timer(MAX_SECONDS + 1, os._exit, [1])  # in case the parent has been killed
    watchdog.daemon = True
    watchdog.start()
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):  # macOS may refuse, or it is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_UNPACKED, _MAX_UNPACKED))
    raw, out = sys.stdin.buffer.read(), sys.stdout.buffer
    try:
        if kind == "picture":
            out.write(_picture(raw, int(page)))
        else:
            for line in {"workbook": _workbook, "pdf": _pdf, "word": _word}[kind](raw):
                out.write(line.encode(errors="replace") + b"\n")
    except ModuleNotFoundError:
        return NO_LIBRARY
    except MemoryError:
        return 1
    except Exception as error:  # each library has errors of its own
        detail = " ".join(str(error).split())[:100].rstrip(".")
        damaged = f"it is damaged, or is not what its name says ({detail}). Ask for another copy"
        cause = str(error) if isinstance(error, Refusal) else damaged
        sys.stderr.buffer.write(b"\n" + cause.encode(errors="replace"))
        return REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
