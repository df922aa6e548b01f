"""OpenAI's and vLLM's ways to ask for a format, and the one constraint that they come to."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from gateway import Constraint, ReplyFormat, RequestObject


def _parse(schema: object) -> object:
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


Schema = Annotated[
    dict[str, Any], BeforeValidator(_parse, json_schema_input_type=dict[str, Any] | str)
]
Choices = Annotated[list[str], Field(min_length=1)]


class NamedSchema(RequestObject):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = Field(True, description="The schema is enforced either way.")


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_schema(cls, data: object) -> object:
        """As llama-server takes it. Like this, any other server that it is passed to does too."""
        match data:
            case {"type": "json_object" | "json_schema", "schema": schema, **rest} if (
                schema is not None and rest.get("json_schema") is None
            ):
                named = {"name": "reply", "schema": schema}
                return {**rest, "type": "json_schema", "json_schema": named}
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the key 'json_schema' go together")
        return self


class StructuredOutputs(RequestObject):
    """Give one of these."""

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model_dump(exclude_defaults=True):
            raise ValueError("it needs one of json, json_object, regex, choice and grammar")
        return self


class Fields(BaseModel, strict=True):
    aliases: ClassVar = {"grammar": "guided_grammar", "json_schema": "guided_json"}

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = Field(None, description="A JSON schema.")
    guided_regex: str | None = Field(None, description="The whole reply must match it.")
    guided_choice: Choices | None = Field(None, description="The reply is one of these.")
    guided_grammar: str | None = Field(None, description="In GBNF, or in llguidance's Lark.")

    @staticmethod
    def defaults_for(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        """A request's format replaces the model's, whichever field has it."""
        return {} if given else defaults

    @staticmethod
    def from_format(format: ReplyFormat) -> dict[str, Any]:
        own: dict[str, Any] = {"type": format.kind}
        if format.kind == "json_schema":
            schema = {} if format.schema is None else {"schema": format.schema}
            own["json_schema"] = NamedSchema.model_construct(
                **{"name": "reply", **format.labels, **schema}
            )
        return {"response_format": format.kind and ResponseFormat.model_construct(**own)}


def find_constraint(
    fields: Mapping[str, Any], format: ReplyFormat | None = None
) -> Constraint | None:
    asked = [each for each in _offers(fields, format) if each.value is not None]
    if len(asked) > 1:
        raise asked[1].refusal(f"a reply can have one format, and {asked[0].param} gives another")
    return asked[0] if asked else None


def _offers(given: Mapping[str, Any], asked: ReplyFormat | None) -> Iterator[Constraint]:
    """With the values that the request has, and not copies, since a batch's prompts share them."""
    fields = Fields.model_validate(given)
    param, schema_param = "response_format", "response_format.json_schema.schema"
    if asked and asked.kind:
        param, schema_param = asked.param, asked.schema_param or asked.param
    if (format := fields.response_format) and format.json_schema:
        yield Constraint("json", format.json_schema.schema_, schema_param)
    elif format and format.type == "json_object":
        yield Constraint("json_object", True, param)
    outputs = {name.rstrip("_"): value for name, value in fields.structured_outputs or ()}
    if outputs.get("json_object"):
        yield Constraint("json_object", True, "structured_outputs.json_object")
    for kind in ("json", "regex", "choice", "grammar"):
        yield Constraint(kind, outputs.get(kind), f"structured_outputs.{kind}")
        name = f"guided_{kind}"
        value = getattr(fields, name)
        yield Constraint(kind, given.get(name) if value == given.get(name) else value, name)
