"""Builds PDFs and images, and reads them back out of a Chat Completions request."""

import base64
import io
import random

from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject


def pdf(*pages, padding=0, password=None, compress=False):
    """Return a PDF with this text, or these drawing commands as bytes, on each page. `padding` adds random bytes."""
    writer = PdfWriter()
    font = names(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica", Encoding="/WinAnsiEncoding")
    for text in pages:
        page, stream = writer.add_blank_page(300, 300), StreamObject()
        page[NameObject("/Resources")] = names(Font=names(F1=font))
        stream.set_data(text if isinstance(text, bytes) else f"BT /F1 12 Tf 20 200 Td ({text}) Tj ET".encode("cp1252"))
        page.replace_contents(stream.flate_encode() if compress else stream)
    if padding:
        writer.add_attachment("padding", random.Random(0).randbytes(padding))
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-256")
    writer.write(written := io.BytesIO())
    return written.getvalue()


def scanned(text, *, size=300):
    """Return the drawing commands of a page with this text and a square image."""
    picture = f"q {size} 0 0 {size} 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
    return f"{picture} BT /F1 12 Tf 20 20 Td ({text}) Tj ET".encode()


def joined(*documents):
    writer = PdfWriter()
    for each in documents:
        writer.append(io.BytesIO(each))
    writer.write(written := io.BytesIO())
    return written.getvalue()


def names(**entries):
    return DictionaryObject(
        {NameObject(f"/{key}"): NameObject(each) if type(each) is str else each for key, each in entries.items()}
    )


def image(kind="png", colour="red"):
    """Return a small image. As a PDF, it is a scan."""
    Image.new("RGB", (16, 16), colour).save(written := io.BytesIO(), kind)
    return written.getvalue()


def encoded(content):
    return base64.b64encode(content).decode()


def parts_of(request):
    for message in request.body["messages"]:
        content = message["content"] or ""
        yield from [{"type": "text", "text": content}] if isinstance(content, str) else content


def files_in(request):
    """Return the content of each image and PDF that a request has as such."""
    urls = (each.get("image_url", {}).get("url") or each.get("file", {}).get("file_data") for each in parts_of(request))
    return [base64.b64decode(url.partition(",")[2]) for url in urls if url]


def text_in(request):
    return "\n".join(each["text"] for each in parts_of(request) if each["type"] == "text")
