"""Text files and PDFs reach the model, in each API."""

import base64
import codecs
import io

import PIL.Image
import pytest

from tests.support.documents import pdf
from tests.support.plugins import plugin
from tests.support.seeing import Seeing, letters, saved
from tests.support.server import CHAT, user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
APIS = [CHAT, RESPONSES, MESSAGES]
SCAN = saved(PIL.Image.new("RGB", (2, 300), (97, 0, 0)), "PDF")


def part(path, data=b"", id=None):
    encoded = base64.b64encode(data).decode()
    if path == MESSAGES:
        source = {"type": "file", "file_id": id} if id else {"type": "base64", "data": encoded}
        return {"type": "document", "source": source}
    file = {"file_id": id} if id else {"filename": "a.pdf", "file_data": f"data:;base64,{encoded}"}
    return {"type": "file", "file": file} if path == CHAT else {"type": "input_file", **file}


def ask(client, path, file, in_result=False):
    messages = user([file])
    if in_result:
        messages = (
            user("Go")
            + {
                CHAT: [{"role": "tool", "tool_call_id": "a", "content": [file]}],
                RESPONSES: [{"type": "function_call_output", "call_id": "a", "output": [file]}],
                MESSAGES: user([{"type": "tool_result", "tool_use_id": "a", "content": [file]}]),
            }[path]
        )
    body = {"input": messages, "max_output_tokens": 1}
    return client.http.post(
        path, json=body if path == RESPONSES else {"messages": messages, "max_tokens": 1}
    )


def reading(serve, **config):
    """The client has the chats that its model was given as `read`."""
    read = []
    observer = plugin(
        gateway_prepare=lambda generation: read.append(generation.prompt.messages[-1]["content"])
    )
    client = serve(extra={"observer": observer}, **config)
    client.read = read
    return client


@pytest.mark.parametrize("path", APIS)
def test_a_pdf_and_a_text_inline_by_id_and_in_a_result(serve, path):
    client = reading(serve, server={"api_keys": ["none", "other"]}).with_key("none")
    text = codecs.BOM_UTF8 + "Née 1\r\nLine 2\r\n".encode()
    pages = "[Page 1]\nRent is due in März\n[Page 2]\n[Page 3]\nSigned\n"
    for data, expected in [
        (pdf("Rent is due in März", "", "Signed"), pages),
        (text, "Née 1\nLine 2\n"),
    ]:
        id = client.sdk.files.create(file=("a.pdf", data), purpose="user_data").id
        for file in part(path, data), part(path, id=id):
            for in_result in False, True:
                assert ask(client, path, file, in_result).status_code == 200
                assert client.read.pop().endswith(f">\n{expected}</document>")
    assert "there is no file" in ask(client.with_key("other"), path, part(path, id=id)).text


@pytest.mark.parametrize("path", APIS)
def test_a_scan_is_seen_or_named(serve, path):
    seeing, blind = serve(Seeing()), reading(serve)
    assert ask(seeing, path, part(path, SCAN)).status_code == 200
    [pixels] = seeing.runner.vision.seen
    assert pixels[700, 5].tolist() == pytest.approx([97, 0, 0], abs=6)
    assert (
        "page 1 is a scan, and the model 'fake' cannot see"
        in ask(blind, path, part(path, SCAN)).text
    )
    assert ask(blind, path, part(path, SCAN), in_result=True).status_code == 200
    assert "cannot be shown" in blind.read.pop()


def test_a_scan_within_a_form_under_a_stamp_is_seen(serve):
    import pypdfium2

    document = pypdfium2.PdfDocument(pdf("Scanned by X"))
    form = pypdfium2.PdfDocument(SCAN).page_as_xobject(0, document).as_pageobject()
    form.transform(pypdfium2.PdfMatrix().scale(200, 1))
    (page := document[0]).insert_obj(form)
    page.gen_content()
    document.save(file := io.BytesIO())
    client = serve(Seeing(length=1))
    assert ask(client, CHAT, part(CHAT, file.getvalue())).status_code == 200
    assert client.runner.vision.seen


def test_an_image_by_its_file_id(serve):
    client = serve(Seeing())
    id = client.sdk.files.create(file=letters("abc"), purpose="vision").id
    for path, image in [
        (RESPONSES, {"type": "input_image", "file_id": id}),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": id}}),
    ]:
        assert ask(client, path, image).status_code == 200
        assert "[aaabbbccc]" in client.runner.last_read()


def test_a_bad_file_is_named_and_harms_nothing(serve):
    whole = pdf("a", "b")
    secrets = b"/O <%b> /U <%b>" % (b"1" * 64, b"2" * 64)
    lock = b"trailer\n<< /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 %b >>" % secrets
    limits = {"plugins": {"documents": {"max_pages": 2}}, "limits": {"document_bytes": 50_000}}
    client = reading(serve, **limits)
    for data, problem in [
        (whole[:300], "damaged"),
        (whole.replace(b"trailer\n<<", lock), "locked"),
        (pdf("a", "b", "c"), "max_pages of 2"),
        (b"a" * 50_001, "document_bytes"),
        (b"PK\x03\x04\xff\0", "only PDFs, images, and text in UTF-8"),
        (b"", "no data"),
    ]:
        error = client.error(messages=user([part(CHAT, data)]))
        assert (error["param"], problem in error["message"]) == ("messages[0].content[0]", True)
        assert ask(client, CHAT, part(CHAT, data), in_result=True).status_code == 200
        assert problem in client.read.pop()
    assert (
        "fetches no files"
        in ask(client, RESPONSES, {"type": "input_file", "file_url": "https://a.invalid"}).text
    )
    assert ask(client, CHAT, part(CHAT, whole)).status_code == 200
    hasty = serve(plugins={"documents": {"max_seconds": 0.001}})
    assert "max_seconds" in hasty.error(messages=user([part(CHAT, whole)]))["message"]


def test_a_plugin_reads_a_kind_of_its_own(serve):
    reader = plugin(gateway_read_document=lambda document: [document.data[::-1].decode()])
    client = serve(Seeing(), extra={"reader": reader})
    client.text(
        messages=user([part(CHAT, b"olleH"), {"type": "text", "text": "Well?"}]), max_tokens=1
    )
    assert "Hello\n\nWell?" in client.runner.last_read()
