"""`average_with: NAME` makes the reply follow the mean of two models' logits."""

from pydantic import BaseModel, Field

from gateway import AuxiliaryName, Companion, LogitsProcessor, hookimpl


class Fields(BaseModel):
    average_with: AuxiliaryName = Field(False, description="Another model to average with.")


class Average(LogitsProcessor):
    runs_at = "before_penalties"  # A later stage would halve the bias and the penalties.
    request_field = "average_with"

    def __init__(self, auxiliary):
        self.companion = Companion(slice(None), auxiliary)

    def combine(self, logits, companion, branch):
        logits[:] = (logits + companion) / 2


@hookimpl
def gateway_request_fields():
    return Fields


@hookimpl
def gateway_logits_processor(generation, model):
    if name := generation.fields.get("average_with"):
        return Average(model.auxiliary(name))
