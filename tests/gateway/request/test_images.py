"""Image files as clients send them: their formats, their limits, their URLs and their dialects."""

import base64
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import PIL.Image
import pytest

from tests.support.seeing import Seeing, data_url, image_part, letters, saved, showing
from tests.support.server import running, user

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)
PART = "messages[0].content[1]"


def halves(left=RED, right=BLUE, mode="RGB"):
    picture = PIL.Image.new(mode, (32, 16), left)
    picture.paste(right, (16, 0, 32, 16))
    return picture


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    return saved(halves().rotate(90, expand=True), "JPEG", exif=exif)


GREYS = (50,) * 3, (200,) * 3
FILES = {
    "png": (saved(halves()), RED, BLUE),
    "jpeg": (saved(halves(), "JPEG"), RED, BLUE),
    "damaged EXIF": (saved(halves(), "WEBP", exif=b"Exif\0\0not TIFF"), RED, BLUE),
    "rotated": (turned(), RED, BLUE),
    "webp": (saved(halves(), "WEBP"), RED, BLUE),
    "gif": (saved(halves(), "GIF", save_all=True, append_images=[halves(BLUE)]), RED, BLUE),
    "cmyk": (saved(halves().convert("CMYK"), "JPEG"), RED, BLUE),
    "grey": (saved(halves(50, 200, "L")), *GREYS),
    "deep grey": (
        saved(PIL.Image.fromarray(np.array(halves(50, 200, "L"), np.uint16) * 257)),
        *GREYS,
    ),
    "alpha": (saved(halves((*RED, 255), (0, 0, 0, 0), "RGBA")), RED, WHITE),
    "keyed": (saved(halves(), transparency=BLUE), RED, WHITE),
}


def test_every_kind_of_file_is_seen_as_a_viewer_shows_it(serve):
    client = serve(Seeing(length=1))
    for name, (data, left, right) in FILES.items():
        client.text(messages=showing(data), max_tokens=1)
        pixels = client.runner.vision.seen.pop()
        assert pixels.shape == (16, 32, 3), name
        assert np.abs(pixels[8, [4, 28]].astype(int) - [left, right]).max() < 8, name
    client.text(
        messages=user([image_part(saved(halves().resize((1024, 64))), detail="low")]), max_tokens=1
    )
    assert client.runner.vision.seen.pop().shape == (32, 512, 3)


def test_a_damaged_file_is_read_or_refused_by_its_path(serve):
    client, chance, refused = (
        serve(Seeing(length=1), limits={"image_pixels": 9999}),
        random.Random(0),
        0,
    )
    for data, *_ in [*FILES.values()] * 8:
        broken = bytearray(data[: chance.choice([len(data), chance.randrange(1, len(data))])])
        broken[chance.randrange(len(broken))] = chance.randrange(256)
        response = client.post({"messages": showing("a", bytes(broken)), "max_tokens": 1})
        if response.status_code != 200:
            assert (response.status_code, response.json()["error"]["param"]) == (400, PART)
            refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([image_part("data:image/png;base64,a")], "not valid base64"),
        ([image_part(saved(halves(), "TIFF")[:300])], "not a whole PNG"),
        ([image_part("file:///etc/hostname")], "send a `data:` URL"),
        ([image_part(saved(PIL.Image.new("1", (101, 100))))], "limits.image_pixels"),
        ([image_part(saved(PIL.Image.new("1", (201, 1))))], "times as long"),
        ([image_part(letters("a") + bytes(2000))], "limits.image_bytes"),
        ([image_part(letters("a"), detail="fine")], "detail"),
        ([image_part(letters("a"), max_pixels=9)], "max_pixels"),
        ([{"type": "image_url"}], "image_url.url"),
        ([image_part(letters("a"))] * 2, "limits.images"),
    ],
)
def test_a_bad_image_is_refused_before_any_is_decoded(serve, parts, words):
    client = serve(Seeing(), limits={"images": 2, "image_pixels": 10000, "image_bytes": 2100})
    error = client.error(messages=user([image_part(letters("b")), *parts]))
    assert error["param"] == f"messages[0].content[{len(parts)}]"
    assert words in error["message"]
    assert not client.runner.vision.seen


@contextmanager
def pictures():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = self.path.partition("/to/")[2] or (self.path == "/loop" and "/loop")
            self.send_response(302 if target else 404 if self.path == "/absent" else 200)
            self.send_header("location", target)
            self.end_headers()
            self.wfile.write(letters("p") + bytes(9999 * (self.path == "/large")))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def test_only_listed_hosts_are_fetched_from_even_through_a_redirect(serve):
    with pictures() as (listed, _), pictures() as (other, asked_of_other):
        client = serve(Seeing(), server={"image_hosts": [listed]}, limits={"image_bytes": 999})

        def ask(url):
            return {"messages": user([image_part(f"http://{url}")]), "max_tokens": 1}

        client.text(**ask(f"{listed}/to/http://{listed}/a.png"))
        assert "[ppp]" in client.runner.last_read()
        for url, words in {
            f"{other}/a.png": "image_hosts",
            f"{listed}@{other}/a.png": "image_hosts",
            f"{listed}/to/http://{other}/a.png": "image_hosts",
            f"{listed}/absent": "404",
            f"{listed}/loop": "redirects",
            f"{listed}/large": "limits.image_bytes",
        }.items():
            assert words in client.error(**ask(url))["message"]
        assert "image_hosts" in serve(Seeing()).error(**ask(f"{other}/a.png"))["message"]
    assert not asked_of_other


def dialects(data):
    """Each route, a body in which the image comes before "What?", and the image's path."""
    text, question = base64.b64encode(data).decode(), {"type": "text", "text": "What?"}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}
    part = {"type": "input_image", "image_url": data_url(data), "detail": "auto"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block, question]}
    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [part, question | {"type": "input_text"}],
    }
    once = {"options": {"num_predict": 1}, "stream": False, "images": [text]}
    return [
        (
            "/v1/chat/completions",
            {"messages": showing(data, "What?"), "max_tokens": 1},
            "messages[0].content[0]",
        ),
        (
            "/v1/responses",
            {"input": user(output["output"]), "max_output_tokens": 1},
            "input[0].content[0]",
        ),
        (
            "/v1/responses",
            {"input": [*user("Go"), output], "max_output_tokens": 1},
            "input[1].output[0]",
        ),
        (
            "/v1/messages",
            {"system": "a", "messages": user([block, question]), "max_tokens": 1},
            "messages[0].content[0]",
        ),
        (
            "/v1/messages",
            {"messages": user([result]), "max_tokens": 1},
            "messages[0].content[0].content[0]",
        ),
        ("/api/generate", {"prompt": "What?", **once}, "images[0]"),
        (
            "/api/chat",
            {
                "messages": [{"role": "user", "content": "What?", "images": once.pop("images")}],
                **once,
            },
            "messages[0].images[0]",
        ),
    ]


def test_every_dialect_shows_an_image_even_to_a_remote_server_or_names_it(serve):
    behind, blind = serve(Seeing()), serve()
    with running({"models": {"m": {"source": f"{behind.url}/v1"}}}) as front:
        for client, letter in (behind, "a"), (front, "b"):
            for path, body, _ in dialects(letters(letter)):
                client.http.post(path, json=body).raise_for_status()
                assert f"[{letter * 3}]What?" in behind.runner.last_read()
    for path, body, param in dialects(letters("a")):
        response = blind.http.post(path, json=body)
        if param in ("input[1].output[0]", "messages[0].content[0].content[0]"):  # Tools' results.
            assert response.raise_for_status().headers["x-gateway-omitted"] == "image"
            continue
        assert response.status_code == 400
        assert f"{param}: the model 'fake' cannot see" in response.text
