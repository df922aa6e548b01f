"""Gets the bytes of a request's images, and holds them to the limits before any is decoded."""

import asyncio
import base64
from contextlib import aclosing
from dataclasses import replace

from gateway.generation import Generation
from gateway.images import Image
from gateway.settings.schema import Limits, Settings
from gateway.utils.image_files import measure

FETCH_SECONDS = 20
MOST_REDIRECTS = 5
LONGEST_SHAPE = 200  # A thinner image would be resized to nothing.


async def with_image_data(generation: Generation, settings: Settings) -> Generation:
    """Each image then has its `data`, and the start of a `data:` URL for it as its `url`."""
    limits, loaded = settings.limits, dict[str, Image]()
    room = limits.image_bytes
    for image in list(generation.images.values())[limits.images :][:1]:
        raise _over(image, "images", limits)
    for mark, image in generation.images.items():
        if not image.data and not image.url.startswith("data:"):
            image = replace(image, data=await _fetch(image, settings.server.image_hosts, room))
        loaded[mark] = await asyncio.to_thread(_checked, image, limits, room)
        room -= len(loaded[mark].data)
    return replace(generation, images=loaded)


def _checked(image: Image, limits: Limits, room: int) -> Image:
    if not image.data:
        head, _, text = image.url.partition(",")
        try:
            image = replace(image, data=base64.b64decode(text) if head.endswith("base64") else b"")
        except ValueError:
            raise image.refusal("it is not valid base64") from None
    if len(image.data) > room:
        raise _over(image, "image_bytes", limits)
    width, height, media_type = measure(image)
    if width * height > limits.image_pixels:
        raise _over(image, "image_pixels", limits)
    if max(width, height) > LONGEST_SHAPE * min(width, height):
        raise image.refusal(f"one side is over {LONGEST_SHAPE} times as long as the other")
    return replace(image, url=f"data:{media_type};base64,")


def _over(image: Image, name: str, limits: Limits) -> Exception:
    problem = f"with it, the request is over this server's limits.{name} of {getattr(limits, name)}"
    return image.refusal(problem, "limit_exceeded")


async def _fetch(image: Image, hosts: list[str], room: int) -> bytes:
    """It stops a little past `room`."""
    import httpx

    async def require_listed(request: httpx.Request) -> None:  # Redirects come here too.
        if request.url.netloc.decode().lower() not in hosts:
            problem = "send a `data:` URL. This server fetches only from its server.image_hosts"
            raise image.refusal(problem)

    data = bytearray()
    try:
        client = await asyncio.to_thread(  # It reads the certificates.
            httpx.AsyncClient,
            event_hooks={"request": [require_listed]},
            headers={"accept-encoding": "identity"},
            timeout=None,
        )
        async with asyncio.timeout(FETCH_SECONDS), client:
            request = client.build_request("GET", image.url)
            # By hand, since httpx would read a redirect's body, whatever its size.
            for _ in range(MOST_REDIRECTS + 1):
                async with aclosing(await client.send(request, stream=True)) as response:
                    if not response.next_request:
                        async for block in response.raise_for_status().aiter_raw():
                            data += block
                            if len(data) > room:
                                break
                        return bytes(data)
                    request = response.next_request
        raise image.refusal(f"its URL redirects over {MOST_REDIRECTS} times")
    except httpx.HTTPStatusError as error:
        raise image.refusal(f"its URL answered with {error.response.status_code}") from None
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, UnicodeError) as error:
        raise image.refusal(f"it cannot be fetched ({type(error).__name__})") from None
