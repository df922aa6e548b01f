"""Gets the bytes of a request's images, and holds them to the limits before any is decoded."""

import asyncio
import base64
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace

from gateway.errors import RequestError
from gateway.generation import Chat, Generation
from gateway.history import unread_note
from gateway.media import Image
from gateway.request.limits import by_priority, over_limit
from gateway.settings.schema import Limits, Settings
from gateway.text.tokenizer import any_of
from gateway.utils.image_files import measure, require_whole

FETCH_SECONDS = 20
MOST_REDIRECTS = 5
LONGEST_SHAPE = 200  # A thinner image would be resized to nothing.


async def with_image_data(generation: Generation, settings: Settings) -> Generation:
    """Each image then has its `data`, and the start of a `data:` URL for it as its `url`."""
    limits, loaded = settings.limits, dict[str, Image]()
    room, own = limits.image_bytes, [it for it in generation.images.values() if not it.is_result]
    if len(own) > limits.images:  # Before any is fetched.
        raise over_limit(own[limits.images], "images", limits)
    for mark, image in by_priority(generation.images)[: limits.images]:
        try:
            if not image.data and not image.url.startswith("data:"):
                image = replace(image, data=await _fetch(image, settings.server.image_hosts, room))
            loaded[mark] = await asyncio.to_thread(_checked, image, limits, room)
            room -= len(loaded[mark].data)
        except RequestError:
            if not image.is_result:
                raise
    return keeping_images(generation, loaded)


def keeping_images(generation: Generation, kept: Mapping[str, Image]) -> Generation:
    """With a note to the model in the place of each other one."""
    images = {mark: kept[mark] for mark in generation.images if mark in kept}
    if not isinstance(chat := generation.prompt, Chat) or len(images) == len(generation.images):
        return replace(generation, images=images)
    note, dropped = unread_note("image"), any_of(generation.images.keys() - kept.keys())
    messages = (
        {**it, "content": dropped.sub(note, it["content"])} if dropped.search(it["content"]) else it
        for it in chat.messages
    )
    return replace(generation, prompt=replace(chat, messages=tuple(messages)), images=images)


def without_results_images(generation: Generation) -> Generation:
    own = {mark: image for mark, image in generation.images.items() if not image.is_result}
    return keeping_images(generation, own) if generation.images else generation


def _checked(image: Image, limits: Limits, room: int) -> Image:
    if not image.data:
        head, _, text = image.url.partition(",")
        try:
            image = replace(image, data=base64.b64decode(text) if head.endswith("base64") else b"")
        except ValueError:
            raise image.refusal("it is not valid base64") from None
    if len(image.data) > room:
        raise over_limit(image, "image_bytes", limits)
    width, height, media_type = measure(image)
    if width * height > limits.image_pixels:
        raise over_limit(image, "image_pixels", limits)
    if max(width, height) > LONGEST_SHAPE * min(width, height):
        raise image.refusal(f"one side is over {LONGEST_SHAPE} times as long as the other")
    if image.is_result:
        require_whole(image)
    return replace(image, url=f"data:{media_type};base64,")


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
