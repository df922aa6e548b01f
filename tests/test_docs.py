"""The docs' examples run, and their tables name what the code has."""

import ast
import inspect
import json
import re
import shlex
import subprocess
from functools import partial
from importlib import import_module
from types import ModuleType

import pytest
import yaml

import gateway.testing
import gateway_llama_cpp
import gateway_reasoning
import gateway_remote
import gateway_tensorrt_llm
import gateway_token_details
import gateway_tools
import gateway_torch
from gateway import Delta, Generation, ModelSettings, hookspecs
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.cli import main, parse_arguments
from gateway.settings.schema import ApiKey, Limits, PromptCacheSettings, ServerSettings
from gateway.settings.sources import Sources
from gateway.testing import check
from gateway.testing.scripted import ScriptedRunner, saying
from gateway_batches import FilesAndBatches
from gateway_beam_search import BeamSearch
from gateway_documents import Documents
from gateway_responses import Responses
from gateway_routing import Routing
from gateway_speech import SpeechToText
from gateway_structured_output import StructuredOutput
from gateway_tools.formats import ToolFormat
from tests.support.checkpoints import save_checkpoint
from tests.support.pages import ROOT, examples, files_in, page
from tests.support.plugins import plugin
from tests.support.reference import SMOL
from tests.support.server import running, user

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def test_the_readmes_client_gets_an_answer(serve, capsys):
    client = serve(ScriptedRunner(saying("Far away.")))
    code, decision, *_ = examples("README.md", "python")
    exec(code.replace("http://127.0.0.1:8000", client.url), names := {})
    assert capsys.readouterr().out == "Far away.\n"
    exec(decision, names)
    assert re.match(r"(shipping|billing) [01]\.\d", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("batches", "BatchRequestCounts(completed=2, failed=0"),
        ("decoders", "-"),
        ("decisions", ("shipping", "billing")),
        ("structured-output", "name="),
        ("tools", "get_weather {"),
    ],
)
def test_a_features_example_runs(serve, capsys, name, words):
    [code] = examples(f"docs/{name}.md", "python")
    exec(code, {"client": serve().sdk, "__name__": "example"})
    assert capsys.readouterr().out.startswith(words)


def test_the_example_of_embeddings_runs(toy, capsys):
    with running(
        {"models": {"m": {"source": str(toy()), "options": {"pooling": "mean"}}}}
    ) as client:
        exec(examples("docs/embeddings.md", "python")[0], {"client": client.sdk})
    assert -1 < float(capsys.readouterr().out) < 1


def test_the_example_search_loads_from_its_file_and_combines(serve, tmp_path, monkeypatch):
    files = files_in("docs/plugin-tutorial.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "varied.py").write_text(files["varied.py"])
    client = serve(**yaml.safe_load(files["varied.yaml"]))
    texts = client.texts(prompt="Go", n=3, varied=True)
    assert texts[0] == client.text(prompt="Go", temperature=0)
    assert len({text[0] for text in texts}) == 3
    client.runner.batches.clear()
    choices = ["north", "south"]
    assert sorted(client.texts(prompt="Go", n=3, varied=True, guided_choice=choices)) == choices
    assert len(client.runner.batches) < len("north")
    error = client.error(prompt="Go", varied=True, use_beam_search=True)
    assert error["message"].startswith("use_beam_search and varied each replace the search")


def test_the_examples_of_the_other_interfaces_run(serve, toy, capsys):
    in_process, tokens, plain = examples("docs/interfaces.md", "python")
    exec(in_process.replace(SMOL, str(toy())), {})
    assert re.search(r"(Yes|No) -\d.*\nOne, two,", capsys.readouterr().out)
    client = serve(ScriptedRunner(saying("Po")))
    exec((tokens + plain).replace("http://127.0.0.1:8000", client.url), {})
    printed = "[80, 111, 257]\n[80]\n[111]\n[257]\n{'aborted': 0}\nPo\nPo\n"
    assert capsys.readouterr().out == printed


def test_the_example_mask_and_the_example_copies_run(serve):
    _, copies, mask, _ = examples("docs/plugins.md", "python")
    exec(mask, names := {})
    masking = plugin(gateway_logits_processor=lambda model: names["NoRepeats"](model.tokenizer))
    client = serve(ScriptedRunner(saying("moon")), extra={"masking": masking})
    assert re.match("mo[^o]", client.text(prompt="Go: ", temperature=0))

    class Copying:
        width = 1

        def run(self, root, logits, emit):
            given = {"generation": Generation("Go"), "delta": Delta(0, "hi", finish_reason="stop")}
            names.update(given, branch=root, token=97, logits=logits)
            exec(copies, names)
            yield [names["other"]]
            emit(names["delta"])

    client = serve(extra={"copying": plugin(gateway_search=lambda: Copying())})
    assert {"text": "HI", "shouted": True}.items() <= client.choice(prompt="Go").items()
    assert names["generation"].sampling.temperature == 0
    assert (len(names["branch"].output), len(names["other"].output)) == (0, 1)


@pytest.mark.parametrize("kind", ["Generation", "Sampling", "Delta", "Branch", "Draw"])
def test_the_reference_has_every_public_member_of_the_data_that_extensions_see(kind):
    text = page("docs/writing-a-backend.md" if kind == "Draw" else "docs/plugins.md")
    section = text.partition(f"### `{kind}`")[2].partition("\n#")[0]
    source = inspect.getsource(getattr(gateway, kind))
    members = re.findall(r"^(?:    (?:def )?| +self\.)([a-z]\w*)(?=[(:]| =)", source, re.M)
    members = set(members) - {"model_config"}
    assert members
    for name in members:
        assert re.search(rf"`(\w+\.)?{name}[`(]", section), name


@pytest.mark.parametrize("name", [*gateway.__all__, *gateway.testing.__all__])
def test_every_public_name_is_described(name):
    text = "".join(
        map(page, (f"docs/{it}.md" for it in ("plugins", "writing-a-backend", "interfaces")))
    )
    assert re.search(rf"`[\w. ]*\b{name}\b", text)


def test_the_example_dialect_runs(serve):
    *_, code = examples("docs/plugins.md", "python")
    exec(code, vars(module := ModuleType("ask")))
    client = serve(ScriptedRunner(saying("Yes")), extra={"ask": module})
    assert client.http.post("/ask", json={"question": "Hm?"}).json() == {"answer": "Yes"}


@pytest.mark.parametrize("name", ["clients", "configuration", "operating", "remote", "scaling"])
def test_an_example_file_is_valid(name, tmp_path, monkeypatch):
    for variable in ("TEAM_KEY", "GPU_BOX_KEY"):
        monkeypatch.setenv(variable, "secret")
    texts = examples(f"docs/{name}.md", "yaml")
    assert texts
    for text in texts:
        models = "models: {gpu-a: {source: a}, gpu-b: {source: b}, cpu: {source: c}}"
        (tmp_path / "a.yaml").write_text(text + models * ("models:" not in text))
        assert main(["config", str(tmp_path / "a.yaml")]) == 0


def commands(start):
    """Of all the pages, as a shell would split them."""
    blocks = "".join(block for name in PAGES for block in examples(name, "sh"))
    lines = blocks.replace("\\\n", "").splitlines()
    found = [shlex.split(line, comments=True) for line in lines if re.match(start, line)]
    assert found
    return found


def test_every_command_of_the_gateways_parses():
    for program, *arguments in commands("gateway |scripts/serve"):
        assert parse_arguments(arguments if program == "gateway" else ["serve", *arguments]).command


def test_the_example_variables_apply(tmp_path, monkeypatch):
    for [assignment] in commands("GATEWAY_"):
        monkeypatch.setenv(*assignment.split("="))
    (tmp_path / "a.yaml").write_text("models: {smol: {source: a}}")
    settings = Sources({"config": str(tmp_path / "a.yaml")}).settings()
    assert int(settings.models["smol"].options["threads"]) == 4
    assert (settings.plugins, len(settings.server.api_keys)) == ({"echo": False}, 1)


def test_every_curl_command_gets_choices(serve, tmp_path):
    files, plugins = files_in("docs/plugin-tutorial.md"), {}
    for name, member in [("no_digits", ":NoDigitsPlugin"), ("varied", "")]:
        (path := tmp_path / f"{name}.py").write_text(files[f"{name}.py"])
        plugins[name] = {"path": f"{path}{member}"}
    client = serve(plugins=plugins)
    for command in commands("curl "):
        command = [each.replace("http://127.0.0.1:8000", client.url) for each in command]
        assert json.loads(subprocess.run(command, capture_output=True).stdout)["choices"]


def test_every_link_leads_somewhere():
    for name in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page(name)):
            path = (ROOT / name).parent / target if target else ROOT / name
            assert path.exists(), (name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (name, target, anchor)


def test_the_example_backend_passes_the_suite_and_equals_transformers(tmp_path, reference):
    backend, test = examples("docs/writing-a-backend.md", "python")
    module = ModuleType("numpy_llama")
    exec(backend, vars(module))
    plugins = {"numpy_llama": module}
    folder = save_checkpoint(tmp_path, reference.tokenizer, tie_word_embeddings=True)
    names = {}
    exec(test.replace(SMOL, str(folder)), names)
    names["check"] = partial(check, plugins=plugins)
    names["test_conformance"]()

    model = {"source": SMOL, "backend": "numpy_llama"}
    with running({"models": {"m": model}}, plugins) as client:
        text = client.text(messages=user("Hi"), temperature=0, max_tokens=6)
    assert text == reference.decode(reference.greedy(reference.chat_ids(user("Hi")), 6))


@pytest.mark.parametrize(
    ("model", "where"),
    [
        (ServerSettings, "configuration"),
        (ModelSettings, "configuration"),
        (PromptCacheSettings, "conversations"),
        (gateway_llama_cpp.Options, "backends"),
        (gateway_torch.Options, "backends"),
    ],
)
def test_every_setting_is_documented(model, where):
    for name in model.model_fields:
        assert f"| `{name}` |" in page(f"docs/{where}.md")
        assert f" {name}:" in page("config/full.yaml")


@pytest.mark.parametrize(
    ("model", "where"),
    [
        (gateway_remote.Options, "remote"),
        (gateway_tensorrt_llm.Options, "gpu"),
        (Routing.Settings, "scaling"),
        (Responses.Settings, "responses"),
        (SpeechToText.Settings, "speech"),
        (FilesAndBatches.Settings, "batches"),
        (Documents.Settings, "images"),
        (gateway_token_details.Fields, "api"),
        (ApiKey, "access"),
        (Limits, "access"),
    ],
)
def test_every_option_has_its_row(model, where):
    for name in model.model_fields:
        assert f"| `{name}` |" in page(f"docs/{where}.md")


def test_every_field_is_documented():
    for name in ChatRequest.model_fields | CompletionRequest.model_fields:
        assert re.search(rf"`{name}[`.]", page("docs/api.md")), name


@pytest.mark.parametrize(
    ("plugin", "where"), [(BeamSearch, "decoders"), (StructuredOutput, "structured-output")]
)
def test_a_plugins_fields_and_settings_are_documented(plugin, where):
    for name in plugin.Settings.model_fields | plugin.gateway_request_fields(None).model_fields:
        assert re.search(rf"`{name}[`:]", page(f"docs/{where}.md")), name
    for name in plugin.Settings.model_fields:
        assert f" {name}:" in page("config/full.yaml")


@pytest.mark.parametrize(
    "name",
    [
        "bad_words",
        "contrast",
        "filters",
        "guidance",
        "keywords",
        "loop_breaker",
        "repetition",
        "token_healing",
        "watermark",
    ],
)
def test_a_decoders_fields_are_documented(name):
    for field in import_module(f"gateway_{name}").Fields.model_fields:
        assert f"| `{field}` |" in page("docs/decoders.md")


def test_the_fields_of_tools_and_reasoning_are_documented():
    for model in (gateway_tools.Fields, ToolFormat, gateway_reasoning.Fields):
        for name in model.model_fields:
            assert f"| `{name}` |" in page("docs/tools.md")
    [example] = map(yaml.safe_load, examples("docs/tools.md", "yaml"))
    assert ToolFormat.model_validate(example["defaults"]["tool_format"]).trigger


def test_the_hook_reference_has_each_hooks_signature_and_docstring():
    def hooks(code):
        nodes = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
        for node in nodes:
            node.decorator_list = []
        return [ast.unparse(node).replace("'", "") for node in nodes]

    reference, *_ = examples("docs/plugins.md", "python")
    assert hooks(reference) == hooks(inspect.getsource(hookspecs)) != []
