"""Any model gives a few errors for any input, and the same result as pydantic for a good one."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel, ValidationError

from gateway import RequestObject
from gateway.api.openai.completions import CompletionRequest
from gateway.utils.fail_fast import fail_fast_validator

MANY = 10_000


class Strict(RequestObject):
    default: list[int] = []
    type: "list[Strict]" = []


@dataclass
class Plain:
    ids: tuple[int, ...]


class Fields(BaseModel):
    """As a third party might write them."""

    either: list[int] | list[list[int]] | set[int] = []
    weights: dict[int, float] = {}
    nested: Strict | None = None
    plain: Plain | None = None
    example: dict[str, str] = {"type": "list"}


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (CompletionRequest, {"prompt": [1.5] * MANY}),
        (CompletionRequest, {"logit_bias": dict.fromkeys(map(str, range(MANY)), "a")}),
        (Fields, {"either": [["a"] * 100] * 100}),
        (Fields, {"weights": dict.fromkeys(range(MANY), "a")}),
        (Fields, {"nested": {"type": [{"default": ["a"] * MANY}]}}),
        (Fields, {"nested": dict.fromkeys(map(str, range(MANY)), 1)}),
        (Fields, {"plain": {"ids": ["a"] * MANY}}),
    ],
)
def test_a_collection_stops_at_its_first_bad_item(model, body):
    with pytest.raises(ValidationError) as usual:
        model.model_validate(body)
    with pytest.raises(ValidationError) as ours:
        fail_fast_validator(model).validate_python(body)
    assert ours.value.error_count() < 100 < MANY <= usual.value.error_count()
    assert ours.value.errors()[0] == usual.value.errors()[0]


def test_a_good_body_gives_the_same_objects():
    nulls = dict.fromkeys(map(str, range(200)))
    body = {"either": [[1]], "nested": nulls | {"type": [{"default": [2]}]}, "plain": {"ids": [3]}}
    found, expected = fail_fast_validator(Fields).validate_python(body), Fields.model_validate(body)
    assert (found, found.model_fields_set) == (expected, expected.model_fields_set)
