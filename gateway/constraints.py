"""From a generation's outline to the logits processor that enforces it."""

from gateway.blame import BlamedProcessor
from gateway.decoding.branch import LogitsProcessor
from gateway.decoding.steering import Steering
from gateway.errors import RequestError
from gateway.generation import Generation
from gateway.models import Model
from gateway.outline import Constraint
from gateway.plugins import Plugins


async def steer(generation: Generation, model: Model, plugins: Plugins) -> list[LogitsProcessor]:
    """No processor, or one."""
    outline, guides = generation.outline, list[LogitsProcessor]()
    for constraint in outline.constraints:
        arguments = {"constraint": constraint, "generation": generation, "model": model}
        if not (answers := await plugins.ask("gateway_compile", **arguments)):
            field = field_of(constraint)
            raise RequestError(
                f"{field} needs a plugin that enforces formats, and none is on.",
                param=field,
                code="unsupported_parameter",
            )
        guides.append(BlamedProcessor(*answers[0]))
    has_limit = outline.aside is not None and outline.aside.limit is not None
    if outline.has_parts and (guides or has_limit):
        return [Steering(generation, model.require_tokenizer(None), guides)]
    return guides


def field_of(constraint: Constraint) -> str:
    return constraint.param.partition(".")[0]
